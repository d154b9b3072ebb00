"""The error that the verifiers of the compiler's own intermediate forms raise."""


class BrokenInvariant(Exception):
    """A pass made something that later passes may not be given. This is a bug in the compiler, not in the module."""


def ensure(condition: object, message: str, *values: object) -> None:
    """Raise `BrokenInvariant` unless `condition` holds. The message is formatted with `values` only then."""
    if not condition:
        raise BrokenInvariant(message.format(*values))
