from tests.hlokiln.adapters.conftest import client, jit  # noqa: F401
from tests.service.conftest import server, shared_bytecode  # noqa: F401
