import numpy as np
import pytest


@pytest.fixture(autouse=True)
def quiet_numpy():
    """These tests overflow and make NaNs on purpose."""
    with np.errstate(all="ignore"):
        yield
