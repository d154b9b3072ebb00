from tests.service.conftest import anyio_backend, server, shared_bytecode, unanswered_url  # noqa: F401
