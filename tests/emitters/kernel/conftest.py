import numpy as np
import pytest


@pytest.fixture(autouse=True)
def quiet_numpy():
    """Silence NumPy's warnings, because these tests overflow and make NaNs on purpose."""
    with np.errstate(all="ignore"):
        yield
