"""A unit of the kernel cache. The file released/unit-1.bin pins version 1, and is never written again."""

from pathlib import Path

from hlokiln.format.compiled_unit import CompiledUnit, decode

KEY, VERSION_1 = "a" * 64, (Path(__file__).with_name("released") / "unit-1.bin").read_bytes()


def test_version_1_is_read_whole():
    facts = {"tasks": 7, "grain": 2, "scratch": 64}
    assert decode(KEY, VERSION_1) == CompiledUnit("define void @f()\n", b"\x7fELF code", {"tile.f32": "b" * 64}, facts)


def test_any_damage_and_another_key_are_noticed():
    changed = [VERSION_1[:at] + bytes([byte ^ 3]) + VERSION_1[at + 1 :] for at, byte in enumerate(VERSION_1)]
    cut = [VERSION_1[:length] for length in range(len(VERSION_1))]
    assert [data for data in [*changed, *cut, VERSION_1 + b"\0"] if decode(KEY, data)] == []
    assert decode("c" * 64, VERSION_1) is None
