"""Each kind of failover, under load. Run these on an idle machine, since they time the recovery."""

import pytest

from tests.service.failover import OneName, Sentinels, check_failover


@pytest.mark.parametrize(
    ("kind", "fault", "tls"),
    [
        (Sentinels, "kill", False),
        (Sentinels, "kill", True),
        (Sentinels, "freeze", False),
        (Sentinels, "switch", False),
        (OneName, "switch", True),
    ],
)
def test_the_fleet_is_back_within_ten_seconds(tmp_path, kind, fault, tls):
    with kind(tmp_path, tls) as store:
        assert check_failover(tmp_path, store, getattr(store, fault)) < 10
