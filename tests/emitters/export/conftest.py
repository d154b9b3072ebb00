from tests.service.conftest import server, shared_bytecode  # noqa: F401
