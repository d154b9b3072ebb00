"""Says in a plain sentence what is wrong with the query of a page's address."""

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

# What a value must be, by the type of pydantic's error. The braces take the error's context.
_RULES = {
    "bool_parsing": "1 or 0",
    "greater_than_equal": "{ge} or more",
    "int_parsing": "a whole number",
    "less_than_equal": "at most {le:,}",
    "literal_error": "{expected}",
}


def refusal(error: RequestValidationError) -> HTTPException:
    first = error.errors()[0]
    name, rule = first["loc"][-1], _RULES.get(first["type"], "something else").format(**first.get("ctx", {}))
    return HTTPException(422, f"the address has {name}={first['input']}, but {name} must be {rule}")
