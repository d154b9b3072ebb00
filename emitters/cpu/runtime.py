"""The runtime object that every artifact carries: the thread pool, and the loop that launches a table of kernels.

A kernel is `void kernel(void **buffers, i64 begin, i64 end, void *scratch)` and computes its tasks [begin, end).
Each thread has a range of the tasks, so that it meets the same data from one launch to the next. It claims half of
what is left at a time, and then helps with the others' ranges: a thread that is asleep or slow delays nobody.
"""

from emitters.kernel.ir.builder import Builder, Operand, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import BOOL, I32, I64, POINTER, VOID, Type
from emitters.machine import Machine
from hlokiln.format import abi
from hlokiln.format.abi import Frame

# The pool's fields, by byte offset. What different threads write is on different cache lines.
_THREADS, _OWNED, _STARTED, _NEXT_ID = 0, 8, 16, 24
_STATE = 64  # The launch's number in the upper half, then the OPEN bit, then how many workers are inside.
_KERNEL, _BUFFERS, _TASKS, _GRAIN, _SCRATCH, _SCRATCH_STRIDE, _PARTS = range(128, 184, 8)
_SLEEPERS = 192
_MUTEX, _CONDITION = 256, 384  # All zeros is how glibc and musl initialise both.
_CURSORS = abi.pool_size(0)

_OPEN = 1 << 31
_SPINS_BEFORE_SLEEP = 1 << 14
_SPINS_BEFORE_YIELD = 1 << 10

STEP_HEADER = 4
"""A step of a launch table is the kernel's number, its tasks, its grain (0 to stay serial) and how many buffers it
has; then for each buffer a word of the frame and an offset from it."""


def runtime(machine: Machine) -> Unit:
    unit = Unit(machine)
    work = _work(unit.define("work", [POINTER, I64]))
    worker = _worker(unit.define("worker", [POINTER], POINTER), work)
    _launch(unit.define(abi.LAUNCH, [POINTER, POINTER, POINTER, I64, POINTER]), work, worker)
    return unit


class _Pool:
    def __init__(self, pointer: Value) -> None:
        self.b, self.pointer = pointer.builder, pointer

    def at(self, field: Operand) -> Value:
        return self.b.offset(self.pointer, field)

    def get(self, field: Operand, type: Type = I64) -> Value:
        return self.b.effect("load", type, self.at(field), data="seq_cst")

    def set(self, field: Operand, value: Operand) -> None:
        self.b.effect("store", VOID, self.at(field), self.b.as_value(value, I64), data="release")

    def add(self, field: int, amount: int) -> Value:
        """The value from before."""
        return self.b.effect("atomicrmw", I64, self.at(field), self.b.constant(I64, amount), data="add")

    def swap(self, field: Operand, old: Operand, new: Operand) -> Value:
        return self.b.effect("cmpxchg", BOOL, self.at(field), self.b.as_value(old, I64), self.b.as_value(new, I64))

    def pthread(self, function: str, *fields: int) -> None:
        self.b.call(f"pthread_{function}", *map(self.at, fields), result=I32)


def _range_start(part: Value, tasks: Value, parts: Value) -> Value:
    return tasks * part / parts


def _relax(b: Builder, spins: Value) -> None:
    if b.machine.is_x86:
        b.call("llvm.x86.sse2.pause")
    else:
        b.call("llvm.aarch64.hint", b.constant(I32, 1))
    with b.when((spins % _SPINS_BEFORE_YIELD).eq(_SPINS_BEFORE_YIELD - 1)):
        b.call("sched_yield", result=I32)


def _work(b: Builder) -> Function:
    pool, me = _Pool(b.parameters[0]), b.parameters[1]
    kernel, buffers = pool.get(_KERNEL, POINTER), pool.get(_BUFFERS, POINTER)
    tasks, grain, parts = map(pool.get, (_TASKS, _GRAIN, _PARTS))
    scratch = b.offset(pool.get(_SCRATCH, POINTER), me * pool.get(_SCRATCH_STRIDE))
    b.store(scratch, b.constant(I64, 0))
    with b.loop(0, b.select(me < parts, parts, 0)) as turn:
        part = (me + turn) % parts
        cursor, end = part * 64 + _CURSORS, _range_start(part + 1, tasks, parts)
        with b.forever():
            begin = pool.get(cursor)
            b.leave_if(begin >= end)
            claimed = b.minimum(begin + b.maximum(grain, (end - begin) >> 1), end)
            with b.when(pool.swap(cursor, begin, claimed)):
                b.call(kernel, buffers, begin, claimed, scratch)
    return b.function


def _worker(b: Builder, work: Function) -> Function:
    pool = _Pool(b.parameters[0])
    me, seen = pool.add(_NEXT_ID, 1) + 1, b.variable(b.constant(I64, 0))

    def has_news() -> Value:
        return (pool.get(_STATE) >> 32).ne(seen.get())

    with b.forever():
        with b.loop(0, _SPINS_BEFORE_SLEEP) as spins:
            b.leave_if(has_news())
            _relax(b, spins)
        with b.when(~has_news()):
            pool.pthread("mutex_lock", _MUTEX)
            pool.add(_SLEEPERS, 1)
            with b.forever():
                b.leave_if(has_news())
                pool.pthread("cond_wait", _CONDITION, _MUTEX)
            pool.add(_SLEEPERS, -1)
            pool.pthread("mutex_unlock", _MUTEX)
        # Being counted in keeps the launch's fields from changing. A latecomer finds it closed and reads none.
        state = pool.add(_STATE, 1)
        seen.set(state >> 32)
        with b.when((state & _OPEN).ne(0)):
            b.call(work, pool.pointer, me)
        pool.add(_STATE, -1)
    b.ret(pool.pointer)
    return b.function


def _launch(b: Builder, work: Function, worker: Function) -> None:
    b.function.exported = True
    frame, kernels, steps, count, buffers = b.parameters

    def word(table: Value, number: Operand, type: Type = I64) -> Value:
        return b.load(b.offset(table, number, I64), type)

    pool, scratch = _Pool(word(frame, Frame.POOL, POINTER)), word(frame, Frame.SCRATCH, POINTER)
    threads, next_step = pool.get(_THREADS), b.variable(steps)
    with b.loop(0, count):
        step = next_step.get()
        number, tasks, grain, arity = (word(step, field) for field in range(STEP_HEADER))
        kernel, places = word(kernels, number, POINTER), b.offset(step, STEP_HEADER, I64)
        next_step.set(b.offset(places, arity * 2, I64))
        with b.loop(0, arity) as argument:
            base = word(frame, word(places, argument * 2), POINTER)
            b.store(b.offset(buffers, argument, I64), b.offset(base, word(places, argument * 2 + 1)))

        # While another caller has the pool, this one works alone.
        has_pool = b.variable((grain > 0) & (threads > 1))
        with b.when(has_pool.get()):
            has_pool.set(pool.swap(_OWNED, 0, 1))
        with b.when(has_pool.get()):
            stride = word(frame, Frame.SCRATCH_STRIDE)
            parts = b.minimum(threads, (tasks + grain - 1) / grain)
            job = {_KERNEL: kernel, _BUFFERS: buffers, _TASKS: tasks, _GRAIN: grain, _PARTS: parts}
            for field, value in (job | {_SCRATCH: scratch, _SCRATCH_STRIDE: stride}).items():
                pool.set(field, value)
            with b.loop(0, parts) as part:
                pool.set(part * 64 + _CURSORS, _range_start(part, tasks, parts))
            _run_job(b, pool, work, worker, threads)
            pool.set(_OWNED, 0)
        with b.otherwise():
            b.store(scratch, b.constant(I64, 0))
            b.call(kernel, buffers, b.constant(I64, 0), tasks, scratch)


def _run_job(b: Builder, pool: _Pool, work: Function, worker: Function, threads: Value) -> None:
    pool.add(_STATE, (1 << 32) + _OPEN)
    with b.when(pool.get(_STARTED).eq(0), rarely=True):
        pool.set(_STARTED, 1)
        # A thread that cannot be created is one that never helps.
        with b.loop(1, threads):
            b.call("pthread_create", b.stack(8), b.constant(POINTER, 0), b.address_of(worker), pool.pointer, result=I32)
    with b.when(pool.get(_SLEEPERS) > 0):
        pool.pthread("mutex_lock", _MUTEX)
        pool.pthread("mutex_unlock", _MUTEX)
        pool.pthread("cond_broadcast", _CONDITION)
    b.call(work, pool.pointer, b.constant(I64, 0))
    pool.add(_STATE, -_OPEN)
    with b.loop(0, 1 << 62) as spins:
        b.leave_if((pool.get(_STATE) & (_OPEN - 1)).eq(0))
        _relax(b, spins)
