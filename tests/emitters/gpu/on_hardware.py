"""A pytest plugin that runs on this machine's GPU whatever the tests would load on the simulator.

pytest -p tests.emitters.gpu.on_hardware tests/emitters/gpu
"""

import pytest

from emitters.simulator import SimulatedModule
from hlokiln.errors import ArtifactError

is_active = False


def _load(module, reverse=False):
    try:
        return module.artifact.load()
    except ArtifactError as error:
        if "GPU is too old" in str(error):
            pytest.skip(str(error))
        raise


def pytest_configure():
    global is_active
    is_active, SimulatedModule.load = True, _load
