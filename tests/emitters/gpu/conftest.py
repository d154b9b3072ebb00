import pytest

from emitters.simulator import fibres
from emitters.simulator.device import SimulatedDevice
from hlokiln.format.targets import why_not_runnable


@pytest.fixture(autouse=True)
def skip_at_the_simulator(monkeypatch):
    """On a CPU that cannot run the simulator, skip a test when it starts one. Tests of ptxas or a GPU still run."""
    if reason := why_not_runnable(fibres.HOST.cpu):
        monkeypatch.setattr(SimulatedDevice, "__init__", lambda *_: pytest.skip(f"no simulator: {reason}"))
