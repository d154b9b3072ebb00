"""The disk cache repairs damage, keeps to its budget, and is safe for several processes."""

import multiprocessing
import tarfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from hlokiln.embedded.disk_cache import DiskCache
from hlokiln.embedded.supplier import FrameworkModule, Supplier
from hlokiln.errors import InvalidRequest
from hlokiln.format.container import pack
from hlokiln.runtime.artifact import Artifact


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "hlokiln" / "artifacts-v1"


def module(name="m", number=1):
    text = f"HloModule {name}\nENTRY e {{ x = f32[] parameter(0)  c = f32[] constant({number})  ROOT y = add(x, c) }}"
    return FrameworkModule(text.encode(), text.encode, is_trivial=False)


def made_up_artifact(number):
    key = f"{number * 0x9E3779B97F4A7C15 % 2**64:016x}" * 4
    return Artifact(pack({"key": key, "target": "aarch64"}, {"constants": bytes(10_000)}, {}))


def test_a_hit_needs_no_hlo_and_another_name_shares_the_artifact():
    first = Supplier(None, None).supply(module())
    again = Supplier(None, None).supply(module()._replace(to_hlo=None))
    renamed = Supplier(None, None).supply(module("other"))
    assert [each.was_compiled for each in (first, again, renamed)] == [True, False, False]
    assert bytes(first.artifact) == bytes(again.artifact) == bytes(renamed.artifact)
    assert Supplier(None, {"allow_contraction": False}).supply(module()).was_compiled


def test_modules_share_a_kernel_through_the_folder(monkeypatch):
    def with_unused_parameter(type):
        text = f"ENTRY e {{ x = f32[9] parameter(0)  u = {type}[] parameter(1)  ROOT y = f32[9] negate(x) }}"
        return FrameworkModule(text.encode(), text.encode, is_trivial=False)

    Supplier(None, None).supply(with_unused_parameter("f32"))
    monkeypatch.setattr("emitters.cpu.backend.emit_kernel_function", None)
    artifact, was_compiled = Supplier(None, None).supply(with_unused_parameter("s32"))
    assert was_compiled and artifact.load()(np.ones(9, "f"), np.int32(0))[0].tolist() == [-1] * 9


def test_a_stored_folder_of_version_1_opens(tmp_path):
    with tarfile.open(Path(__file__).parent / "released/artifacts-v1.tar.gz") as stored:
        stored.extractall(tmp_path, filter="tar")
    assert bytes(DiskCache().get_by_digest("d" * 64)) == bytes(made_up_artifact(1))
    assert DiskCache().get_attachment("a wrapper") == b"its executable"


def test_the_folder_has_the_layout_of_version_1(folder):
    artifact = made_up_artifact(1)
    folder.mkdir(parents=True)
    (folder / f"{artifact.key}.kiln").write_bytes(bytes(artifact))
    (folder / "digest.link").symlink_to(f"{artifact.key}.kiln")
    assert bytes(DiskCache().get_by_digest("digest")) == bytes(artifact)


@pytest.mark.parametrize("damage", ["cut short", "empty", "another artifact", "deleted", "link replaced"])
def test_damage_is_repaired(folder, damage):
    supplier = Supplier(None, None)
    good = bytes(supplier.supply(module()).artifact)
    (file,), (link,) = folder.glob("*.kiln"), folder.glob("*.link")
    if damage == "deleted":
        file.unlink()
    elif damage == "link replaced":
        link.unlink()
        link.write_text("junk")
    else:
        file.write_bytes({"cut short": good[:-9], "empty": b"", "another artifact": bytes(made_up_artifact(1))}[damage])
    assert bytes(supplier.supply(module()).artifact) == good
    assert not supplier.supply(module()._replace(to_hlo=None)).was_compiled


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "hlokiln").write_text("a file in the way")
    supplier = Supplier(None, None)
    assert [supplier.supply(module(number=n)).artifact.load()(1.0)[0] for n in (1, 2)] == [2, 3]
    assert caplog.text.count("cannot write its cache") == 1


def test_the_budget_holds_and_spares_what_is_in_use(folder, monkeypatch):
    monkeypatch.setenv("HLOKILN_DISK_CACHE_BYTES", "1000000")
    cache, largest = DiskCache(), 0
    for number in range(400):
        cache.put(str(number), made_up_artifact(number))
        assert cache.get_by_digest("0")
        largest = max(largest, sum(file.stat().st_size for file in folder.glob("*.kiln")))
    assert 800_000 < largest <= 1_000_000
    assert cache.get_by_digest("399") and not cache.get_by_digest("1")
    assert len(list(folder.glob("*.link"))) == len(list(folder.glob("*.kiln")))


def test_a_budget_that_is_not_a_number_is_named(monkeypatch):
    monkeypatch.setenv("HLOKILN_DISK_CACHE_BYTES", "2G")
    with pytest.raises(InvalidRequest, match=r"HLOKILN_DISK_CACHE_BYTES must be .* not '2G'"):
        DiskCache()


def churn(_):
    """Write and read the same few entries, and count the reads that gave a wrong artifact and a right one."""
    cache, found = DiskCache(), []
    for turn in range(300):
        cache.put(str(turn % 20), made_up_artifact(turn % 20))
        if artifact := cache.get_by_digest(str(turn * 7 % 20)):
            found.append(bytes(artifact) == bytes(made_up_artifact(turn * 7 % 20)))
    return found.count(False), found.count(True), cache._has_warned


def test_processes_share_the_folder_while_it_is_trimmed(monkeypatch):
    monkeypatch.setenv("HLOKILN_DISK_CACHE_BYTES", "150000")
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        for wrong, right, has_warned in pool.map(churn, range(3)):
            assert (wrong, has_warned) == (0, False) and right > 0
