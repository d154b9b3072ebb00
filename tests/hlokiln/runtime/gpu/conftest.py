from tests.emitters.gpu.conftest import skip_at_the_simulator  # noqa: F401
