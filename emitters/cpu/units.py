"""Gathers the compiled units of one artifact: each from the kernel cache, or else by emitting it and running LLVM.

Every kernel and every routine is an LLVM module of its own, whose text depends on nothing but its key. So an artifact
has the same bytes whichever of its units were cached, and whichever threads compiled the rest.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from emitters import fingerprint
from emitters.cpu.builder import CpuUnit
from emitters.cpu.runtime import runtime
from emitters.kernel import codegen
from emitters.kernel.ir.builder import Builder, Routine, Unit
from emitters.kernel.ir.llvm_text import print_unit
from emitters.kernel.ir.operations import Function, Region
from emitters.kernel.ir.types import VOID, Type
from emitters.machine import Machine
from emitters.options import Options
from hlokiln.format import compiled_unit
from hlokiln.format.compiled_unit import CompiledUnit

Lookup: TypeAlias = Callable[[Sequence[str]], Mapping[str, bytes]]
"""A kernel cache, as the compiler sees it: returns the bytes, perhaps damaged, of each key that it has."""

_MOST_REMEMBERED = 512
_remembered: dict[str, CompiledUnit] = {}
"""The runtimes, routines and common entry functions that this process used last, oldest first.

Only the owner of a batch touches it.
"""


class ProgramUnit(CpuUnit):
    """The unit of a kernel or an entry function. Its helpers are routines, so that all the kernels share them."""

    def helper(
        self,
        stem: str,
        key: tuple[Hashable, ...],
        parameters: Sequence[Type | tuple[Type, int]],
        body: Callable[[Builder], object],
        result: Type = VOID,
    ) -> Function:
        def emit(unit: Unit, name: str, *_: Hashable) -> Function:
            b = unit.define(name, parameters, result)
            body(b)
            return b.function

        emit.__name__ = stem
        return Function(self.routine(emit, *key), result, Region(None))


class _Pending(NamedTuple):
    job: codegen.Job
    is_remembered: bool


class UnitSupplier:
    """Finds or compiles units by key. A unit that LLVM is still working on has no code until `finish`."""

    def __init__(self, machine: Machine, options: Options, batch: codegen.Batch, lookup: Lookup | None) -> None:
        self.machine, self.options, self._batch, self._lookup = machine, options, batch, lookup
        self.units: dict[str, CompiledUnit] = {}
        self.emitted: list[Unit] = []
        """The kernel IR of the units that were not found."""
        self._pending: dict[str, _Pending] = {}
        self._asked: set[str] = set()
        self._unstored: dict[str, None] = {}

    def new_unit(self) -> Unit:
        return ProgramUnit(self.machine, self.options.allow_excess_precision, self.options.allow_contraction)

    def key(self, identity: str) -> str:
        """Return the key of a unit that `identity` decides, together with the target, the options and the compiler."""
        return fingerprint.unit_key(identity, self.machine, self.options)

    def fetch(self, keys: Iterable[str]) -> None:
        """Add to `units` those of the `keys` that are cached, if the routines that they call are too."""
        keys = [key for key in dict.fromkeys(keys) if key not in self._asked]
        self._asked.update(keys)
        found = {key: _remembered[key] for key in keys if key in _remembered}
        if self._lookup and (others := [key for key in keys if key not in found]):
            for key, data in self._lookup(others).items():
                if unit := compiled_unit.decode(key, data):
                    found[key] = unit
        if called := [key for unit in found.values() for key in unit.routines.values()]:
            self.fetch(called)
        # A routine that is found here may call another that is, so each round adds the units whose callees are in.
        while ready := [key for key, unit in found.items() if self.units.keys() >= set(unit.routines.values())]:
            self.units.update((key, found.pop(key)) for key in ready)

    def add(self, key: str, unit: Unit, facts: dict[str, int]) -> None:
        """Start to compile a kernel's unit, and supply the routines that it calls."""
        self._submit(key, unit, print_unit(unit), facts, is_remembered=False)

    def add_entry(self, unit: Unit, is_common: bool) -> str:
        """Supply the unit of an entry function, and return its key. Only its text identifies it.

        One that `is_common` is likely to be in many modules, so it is kept in memory like a routine.
        """
        text = print_unit(unit)
        key = self.key(f"entry {hashlib.sha256(text.encode()).hexdigest()}")
        self.fetch([key])
        if key not in self.units:
            self._submit(key, unit, text, {}, is_remembered=is_common)
        elif is_common:
            _remember(key, self.units[key])
        return key

    def add_runtime(self) -> str:
        """Supply the thread pool's unit, and return its key."""
        machine = self.machine.baseline
        return self._add_remembered("runtime", machine, lambda: runtime(machine))

    def finish(self) -> None:
        self._batch.finish()
        for key, pending in self._pending.items():
            self.units[key] = self.units[key]._replace(code=pending.job.result())
            if pending.is_remembered:
                _remember(key, self.units[key])

    def unstored(self) -> dict[str, bytes]:
        """Return, by key, the bytes that the kernel cache should store so that it has all these units next time."""
        return {key: compiled_unit.encode(key, self.units[key]) for key in self._unstored} if self._lookup else {}

    def _submit(self, key: str, unit: Unit, text: str, facts: dict[str, int], is_remembered: bool) -> None:
        self.emitted.append(unit)
        self._pending[key] = _Pending(self._batch.submit(text, unit.machine), is_remembered)
        routines = {routine.name: self._add_routine(routine) for routine in unit.routines}
        self.units[key] = CompiledUnit(text, b"", routines, facts)
        self._mark_unstored(key)

    def _mark_unstored(self, key: str) -> None:
        """Mark a unit and all that it calls. A routine in this process's memory need not be in the cache."""
        if key not in self._unstored:
            self._unstored[key] = None
            for routine in self.units[key].routines.values():
                self._mark_unstored(routine)

    def _add_routine(self, routine: Routine) -> str:
        def emit() -> Unit:
            unit = CpuUnit(self.machine)
            routine.emit(unit, routine.name, *routine.arguments).exported = True
            return unit

        return self._add_remembered(f"routine {routine.emit.__module__} {routine.name}", self.machine, emit)

    def _add_remembered(self, identity: str, machine: Machine, emit: Callable[[], Unit]) -> str:
        key = fingerprint.unit_key(identity, machine, Options())
        self.fetch([key])
        if key not in self.units:
            unit = emit()
            self._submit(key, unit, print_unit(unit), {}, is_remembered=True)
        elif key not in self._pending:
            _remember(key, self.units[key])
        return key


def _remember(key: str, unit: CompiledUnit) -> None:
    _remembered.pop(key, None)
    _remembered[key] = unit
    if len(_remembered) > _MOST_REMEMBERED:
        del _remembered[next(iter(_remembered))]
