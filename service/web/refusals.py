"""Records the requests to compile that fail before they reach `Node.compile`, which records the others."""

from collections.abc import Iterator
from contextlib import contextmanager

from service.common.naming import guess_name
from service.compile.node import Node
from service.web import problems


@contextmanager
def noted(node: Node, target: str | None = None, body: bytes = b"") -> Iterator[None]:
    """Count an exception from the block as a failed request, and write it to the journal of failures.

    `target` and `body` are the request's, as far as they are known.
    """
    try:
        yield
    except Exception as error:
        problem = problems.describe(error)
        kind = problem.title.lower() if problem.type == "about:blank" else problem.type
        node.failures.note(guess_name(body), target or "", kind, problem.detail)
        raise
