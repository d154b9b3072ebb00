import os

import pytest

from hlokiln.runtime import cores
from hlokiln.runtime.cores import available_cores, cpu_quotas
from hlokiln.runtime.threads import pool_threads
from service.cli import main


def test_cpu_quotas_of_both_cgroup_versions(tmp_path):
    files = {
        "membership": "0::/pod/box\n",
        "pod/cpu.max": "250000 100000\n",
        "pod/box/cpu.max": "max 100000\n",
        "cpu/cpu.cfs_quota_us": "50000\n",
        "cpu/cpu.cfs_period_us": "100000\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert sorted(cpu_quotas(tmp_path, tmp_path / "membership")) == [1, 3]


@pytest.mark.parametrize(("quotas", "expected"), [([], 64), ([100, 3], 3), ([1], 1)])
def test_every_default_follows_the_affinity_mask_and_the_quota(monkeypatch, quotas, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(cores, "cpu_quotas", lambda *_: quotas)
    monkeypatch.delenv("HLOKILN_THREADS", raising=False)
    assert available_cores() == pool_threads() == expected

    monkeypatch.setenv("HLOKILN_THREADS", "7")
    assert (available_cores(), pool_threads()) == (expected, 7)
    serve = main.commands["serve"].make_context("serve", []).params
    worker = main.commands["worker"].make_context("worker", ["--redis-url=unused"]).params
    assert (serve["workers"], worker["workers"], serve["parsers"]) == (expected, expected, min(2, expected))
