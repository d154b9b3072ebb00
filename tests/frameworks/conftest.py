from tests.hlokiln.adapters.conftest import client, jit, server, shared_bytecode  # noqa: F401
