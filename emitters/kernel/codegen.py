"""Hands LLVM text to LLVM's back end, for an object file or for assembly.

Generating machine code is the longest part of a compile, so a `Batch` does it on several threads while Python goes on
emitting. LLVM is thread-safe as long as each thread has its own context and target machine. llvmlite cannot know that
they do, and takes one lock around every call. So the batch's owner holds that lock throughout, which keeps every other
user of llvmlite out, and its threads call the one function that generates code without taking it.
"""

import ctypes
import functools
import gc
import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import llvmlite.binding as llvm

from emitters.machine import Machine
from hlokiln import forks

_MOST_THREADS = 8
"""One Python thread emits the modules, and it cannot keep more threads than this busy."""
_MOST_WAITING = 64
"""Each parsed module holds a context's worth of memory, so the owner stops emitting to help once this many wait."""


def object_code(text: str, machine: Machine) -> bytes:
    """Return the ELF object that an LLVM module compiles to."""
    with _exclusive_use():
        return bytes(_target_machine(machine).emit_object(_prepared(text, machine)))


def assembly(text: str, machine: Machine) -> str:
    """Return the assembly that an LLVM module compiles to. For a GPU, that is PTX."""
    with _exclusive_use():
        return str(_target_machine(machine).emit_assembly(_prepared(text, machine)))


class Job:
    """The compile of one LLVM module in a batch. Only `run` may be called on a thread other than the batch's owner."""

    def __init__(self, text: str, machine: Machine) -> None:
        self._machine, self._code = machine, b""
        self._module = self._buffer = None
        self._message = ctypes.c_char_p()
        self._error = ""
        try:
            self._module = _prepared(text, machine)
        except RuntimeError as error:  # It is raised later, so that the kernel IR's verifier can name the fault first.
            self._error = str(error)

    def run(self, thread: int) -> None:
        if self._module:
            generate = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
            self._buffer = generate(_target_machine(self._machine, thread), self._module, True, self._message)

    def collect(self) -> None:
        """Take the code out of LLVM, and free all that the job held there.

        Freeing takes llvmlite's lock, so it cannot be left to whichever thread drops the job last.
        """
        lib = llvm.ffi.lib
        if self._buffer:
            start, size = lib.LLVMPY_GetBufferStart(self._buffer), lib.LLVMPY_GetBufferSize(self._buffer)
            self._code = ctypes.string_at(start, size)
            lib.LLVMPY_DisposeMemoryBuffer(self._buffer)
        self._module = self._buffer = None

    def result(self) -> bytes:
        """Return the ELF object, once the batch has finished."""
        if not self._code:
            raise RuntimeError(self._error or f"LLVM generated no code: {self._message.value!r}")
        return self._code


class Batch:
    """Compiles LLVM modules to objects on up to `threads` threads, of which the owner is number 0. Use `batch`."""

    def __init__(self, threads: int) -> None:
        self._most_helpers = min(threads, _MOST_THREADS) - 1
        self._helpers: list[threading.Thread] = []
        self._waiting: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._done: queue.SimpleQueue[Job] = queue.SimpleQueue()

    def submit(self, text: str, machine: Machine) -> Job:
        job = Job(text, machine)
        for thread in range(1, 1 + self._most_helpers):
            _target_machine(machine, thread)  # Making one takes llvmlite's lock, which only the owner can do.
        self._waiting.put(job)
        if len(self._helpers) < self._most_helpers:
            self._start_helper()
        self._work_down_to(_MOST_WAITING)
        return job

    def finish(self) -> None:
        """Return when every job that has been submitted has its result."""
        self._work_down_to(0)
        self.close()

    def close(self) -> None:
        """Drop the jobs that have not started, and wait for the rest."""
        with suppress(queue.Empty):
            while True:
                self._waiting.get_nowait()
        for _ in self._helpers:
            self._waiting.put(None)
        while self._helpers:
            self._helpers[-1].join()
            self._helpers.pop()
        self._collect()

    def _start_helper(self) -> None:
        helper = threading.Thread(target=self._help, args=[1 + len(self._helpers)], name="hlokiln-llvm")
        try:
            helper.start()
        except RuntimeError:  # The process is at a limit, or is exiting. The owner does the work instead.
            self._most_helpers = len(self._helpers)
        else:
            self._helpers.append(helper)

    def _help(self, thread: int) -> None:
        while job := self._waiting.get():
            job.run(thread)
            self._done.put(job)

    def _work_down_to(self, count: int) -> None:
        with suppress(queue.Empty):
            while self._waiting.qsize() > count and (job := self._waiting.get_nowait()):
                job.run(0)
                job.collect()
        self._collect()

    def _collect(self) -> None:
        while not self._done.empty():
            self._done.get().collect()


@contextmanager
def batch(threads: int) -> Iterator[Batch]:
    """Yield a batch whose owner is the calling thread. No other thread can use llvmlite until the block ends."""
    with _exclusive_use():
        # A collection on a helper thread could finalise an object of llvmlite's, and so wait for the owner's lock.
        thresholds = gc.get_threshold()
        jobs = Batch(threads)
        try:
            gc.set_threshold(0)
            yield jobs
        finally:
            try:
                jobs.close()
            finally:
                gc.set_threshold(*thresholds)


_depth = 0
"""How many blocks of `_exclusive_use` are open, plus one for each call of `reserve`. llvmlite's lock guards it."""


def reserve() -> None:
    """Leave LLVM set up for hlokiln, in a process that has no other use for it. That saves time in each compile."""
    global _depth
    with _exclusive_use():
        _depth += 1


@contextmanager
def _exclusive_use() -> Iterator[None]:
    """Hold llvmlite's lock, with loop strength reduction off.

    That pass takes a fifth of LLVM's time and makes our loops worse. The kernel builder has already hoisted the
    invariant part of each address, and the pass would turn the one offset that the arrays share into a pointer to step
    for each array. LLVM's only switch for it is process-wide. The lock is held while the switch is off, so Numba and
    other users of llvmlite never compile with it off.
    """
    global _depth
    with forks.postponed(), llvm.ffi.lib._lock:
        _depth += 1
        try:
            if _depth == 1:
                llvm.set_option("hlokiln", "-disable-lsr=true")
            yield
        finally:
            _depth -= 1
            if not _depth:
                llvm.set_option("hlokiln", "-disable-lsr=false")


def _prepared(text: str, machine: Machine) -> Any:
    """Parse and verify a module, and promote its stack variables to registers.

    No other optimisation runs, because building the kernel IR has already done the rest of a middle end's work.
    """
    target = _target_machine(machine)
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = _data_layout(machine)
    module.verify()
    if " = alloca " in text:
        # llvmlite leaks 1.5 KB with each pass builder. Keeping one would be worse: each run leaves callbacks in it that
        # point into a stack frame which has ended, and the next run calls them.
        _promotion().run(module, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options(0)))
    return module


@functools.cache
def _promotion() -> Any:
    """Return the one pass manager that all compiles share, since llvmlite never frees a pass manager."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    return passes


@functools.cache
def _data_layout(machine: Machine) -> str:
    return str(_target_machine(machine).target_data)


_target_machines: dict[tuple[Machine, int], Any] = {}


def _target_machine(machine: Machine, thread: int = 0) -> Any:
    """Return the target machine that the thread of this number uses in every batch."""
    if (machine, thread) not in _target_machines:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        _target_machines[machine, thread] = llvm.Target.from_triple(machine.triple).create_target_machine(
            cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
        )
    return _target_machines[machine, thread]
