"""A fault that is planted in a pass is caught by a verifier, which names that pass; and the dump shows every pass."""

import re

import pytest

import emitters
from emitters import pipeline
from emitters.cpu import backend
from emitters.hlo.builder import operands_of, operation
from emitters.hlo.module import Instruction
from emitters.invariants import BrokenInvariant
from emitters.kernel.ir.types import I64, POINTER
from emitters.passes.simplify import SIMPLIFICATIONS
from emitters.planning import arena, buffers
from hlokiln.errors import UnsupportedModule

CHAIN = """ENTRY e {
  x = f32[64,64] parameter(0)
  a = f32[64,64] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  b = f32[64,64] dot(a, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  c = f32[64,64] dot(b, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  d = f32[64,64] dot(c, a), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT r = f32[64,64] negate(d)
}"""
SWAP = """
more { s = (pred[], f32[8], f32[8]) parameter(0)  ROOT p = pred[] get-tuple-element(s), index=0 }
swap {
  s = (pred[], f32[8], f32[8]) parameter(0)
  a = f32[8] get-tuple-element(s), index=1
  b = f32[8] get-tuple-element(s), index=2
  no = pred[] constant(false)
  ROOT t = (pred[], f32[8], f32[8]) tuple(no, b, a)
}
ENTRY e {
  s = (pred[], f32[8], f32[8]) parameter(0)
  ROOT w = (pred[], f32[8], f32[8]) while(s), condition=more, body=swap
}"""


@pytest.fixture(autouse=True)
def verifying(monkeypatch):
    monkeypatch.setenv("HLOKILN_VERIFY", "1")


def test_a_rule_that_changes_a_shape_is_named(monkeypatch):
    def forgets_a_row(negate):
        return operands_of(negate)[0][1:]

    monkeypatch.setitem(SIMPLIFICATIONS, "negate", [forgets_a_row])
    with pytest.raises(BrokenInvariant, match="the rule forgets_a_row turns") as caught:
        emitters.compile(CHAIN)
    assert "'simplify'" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("opcode", "attributes", "complaint"),
    [
        ("matmul", {"batch": 0, "depth": 2}, "its shape must be"),
        ("compare", {"direction": "LT"}, r"lacks the attributes \['total_order'\]"),
        ("matmul", {"batch": 0, "depth": 1, "fast": True}, r"does not list its attributes \['fast'\]"),
        ("softplus", {}, "has no row for softplus"),
        ("call", {}, "flat HLO has no call"),
    ],
)
def test_an_ill_formed_instruction_is_caught(monkeypatch, opcode, attributes, complaint):
    def rule(negate):
        (x,) = operands_of(negate)
        return operation(opcode, x.element, x.dims, x, x, **attributes)

    monkeypatch.setitem(SIMPLIFICATIONS, "negate", [rule])
    with pytest.raises(BrokenInvariant, match=f"the pass 'simplify' broke an invariant: %{opcode}.*{complaint}"):
        emitters.compile(CHAIN)


def test_windows_that_leave_their_operand_are_caught(monkeypatch):
    def rule(negate):
        return Instruction("windows", negate.shape, negate.operands, {"walks": ((0, 1), (1, 2))})

    monkeypatch.setitem(SIMPLIFICATIONS, "negate", [rule])
    with pytest.raises(BrokenInvariant, match=r"reach the element .63, ?126."):
        emitters.compile(CHAIN)


def test_a_pass_that_leaves_its_work_undone_is_caught(monkeypatch):
    monkeypatch.setattr(pipeline, "split_complex", lambda entry, _: entry)
    with pytest.raises(BrokenInvariant, match=r"'split-complex'.*still complex"):
        emitters.compile("ENTRY e { z = c64[] parameter(0)  ROOT r = f32[] real(z) }")


@pytest.mark.parametrize("opcode", ["matmul", "windows", "prefix-scan", "rng-key"])
def test_a_module_cannot_use_an_internal_opcode(opcode):
    with pytest.raises(UnsupportedModule, match="unknown opcode"):
        emitters.compile(f"ENTRY e {{ x = f32[4] parameter(0)  ROOT r = f32[4] {opcode}(x) }}")


def test_live_buffers_that_overlap_are_caught(monkeypatch):
    pack = arena.pack

    def pack_with_short_lives(temporaries):
        temporaries = list(temporaries)
        for buffer in temporaries:
            buffer.last_use = min(buffer.last_use, buffer.first_use + 1)
        return pack(temporaries)

    monkeypatch.setattr(arena, "borrow", lambda *_: None)
    monkeypatch.setattr(arena, "pack", pack_with_short_lives)
    with pytest.raises(
        BrokenInvariant, match=r"'plan'.*%matmul\.5 reads %matmul\.2 from a buffer that holds %matmul\.4"
    ):
        emitters.compile(CHAIN)


def test_a_read_before_the_write_is_caught(monkeypatch):
    def swapped(*arguments):
        plan = buffers.assign_buffers(*arguments)
        plan.steps[:2] = plan.steps[1::-1]
        return plan

    monkeypatch.setattr(pipeline, "assign_buffers", swapped)
    with pytest.raises(BrokenInvariant, match=r"'plan'.*from a buffer that is unwritten"):
        emitters.compile(CHAIN)


def test_a_parallel_copy_done_in_sequence_is_caught(monkeypatch):
    def in_sequence(scope, moves):
        for destination, (source, shape) in moves.items():
            scope._copy(source, destination, shape)

    monkeypatch.setattr(buffers._Scope, "_parallel_copy", in_sequence)
    with pytest.raises(BrokenInvariant, match=r"'plan'.*from a buffer that holds"):
        emitters.compile(SWAP)


def escape_from_a_loop(b, frame):
    with b.loop(0, 8) as counter:
        inside = counter * 3
    b.store(frame, inside)


def mix_types(b, frame):
    b.store(frame, b.pure("fadd", I64, b.load(frame, I64), b.load(frame, I64)))


def prefetch_a_vector(b, frame):
    b.call("llvm.prefetch", b.offset(frame, b.vector(I64, [0, 8])))


def branch_on_a_mask(b, frame):
    with b.when(b.load(frame, I64, 4) < 0):
        pass


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (escape_from_a_loop, "is not in scope"),
        (mix_types, "it needs floats"),
        (prefetch_a_vector, "a vector of addresses"),
        (branch_on_a_mask, "must be one bool"),
    ],
)
def test_ill_formed_kernel_ir_is_caught(monkeypatch, mistake, complaint):
    emit_entry = backend.emit_entry

    def with_mistake(unit, *arguments):
        entry = emit_entry(unit, *arguments)
        b = unit.define("mistaken", [POINTER])
        mistake(b, b.parameters[0])
        return entry

    monkeypatch.setattr(backend, "emit_entry", with_mistake)
    with pytest.raises(BrokenInvariant, match=f"'emit'.*in the function mistaken.*{complaint}"):
        emitters.compile(CHAIN)


def test_the_dump_has_every_pass_and_changes_nothing(monkeypatch, tmp_path):
    plain = emitters.compile(CHAIN, "x86-64-v3")
    monkeypatch.setenv("HLOKILN_DUMP", str(tmp_path / "dump"))
    monkeypatch.setenv("HLOKILN_VERIFY", "0")
    assert bytes(emitters.compile(CHAIN, "x86-64-v3")) == bytes(plain)

    folder = tmp_path / "dump" / f"{plain.key[:12]}-x86-64-v3"
    passes = [
        "decode",
        "inline",
        "split-complex",
        "layout",
        "attention",
        "simplify",
        "narrow",
        "absorb",
        "plan",
        "emit",
        "listings",
        "llvm",
        "pack",
    ]
    assert re.findall(r"(?m)^\d+-(\S+) +[\d.]+ ms$", (folder / "times.txt").read_text()) == passes
    names = r"(?m)^\S+(?= \{)|(?<== )\S+(?=\()"  # The plan is dumped before its kernels take their functions' names.
    assert re.sub(names, "", (folder / "8-plan.txt").read_text()) == re.sub(names, "", plain.text("optimized-hlo"))
    assert (folder / "9-emit.ll").read_text() == plain.text("llvm")
    pairs = re.findall(r"(?m)^(%\S+) -> (%\S+)$", (folder / "8-plan-not-fused.txt").read_text())
    assert len(pairs) == 4  # Each product reads earlier ones: b reads a, c reads b, and d reads c and a.
    assert all(f"{name} = " in (folder / "7-absorb.hlo").read_text() for pair in pairs for name in pair)
