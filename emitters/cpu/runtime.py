"""The runtime object that every CPU artifact carries: the thread pool, and the loop that runs a table of launches.

A kernel is `void kernel(void **buffers, i64 begin, i64 end, void *scratch)` and computes its tasks [begin, end). A
parallel launch cuts the tasks into one part for each thread. Each thread starts on its own part, so that it meets the
same data from one launch to the next, and then helps with the others. No launch waits for a thread that is asleep:

    for part in my own part, then each of the others:
        while the part has tasks left:
            claim half of them, and at least `grain`, by compare-and-swap on the part's cursor
            kernel(buffers, first claimed, end of claim, my scratch)

The calling thread is thread 0. The workers start at the first parallel launch. Between launches they spin for a while,
and then sleep on a condition variable. A program that is about to call a library dismisses them, and they then sleep at
once, which leaves the cores to the library's own threads.

A pool may instead borrow the threads of an OpenMP runtime, such as PyTorch's. Each launch is then one parallel region,
and the pool has no workers.

A launch table is an array of 64-bit words with a row for each launch. A row holds the kernel's number, its number of
tasks, its grain (0 for a serial kernel) and its number of buffers. Two words follow for each buffer: which word of the
frame holds its base address, and its offset from there in bytes.

Artifacts share one pool in a process only if their runtimes are identical, so any change to the code that is generated
here gives new artifacts a separate pool from stored ones.
"""

from emitters.kernel.ir.builder import Builder, Operand, Unit, Value
from emitters.kernel.ir.operations import Function
from emitters.kernel.ir.types import BOOL, I32, I64, POINTER, VOID, Type
from emitters.machine import Machine
from hlokiln.format import abi
from hlokiln.format.abi import Frame, PoolWord

# The pool's fields, by byte offset. Fields that different threads write lie on different cache lines.
_THREADS, _PARALLEL, _THREAD_NUMBER = (8 * word for word in PoolWord)  # The loader sets these.
_OWNED = 8  # 1 while a caller has a launch on the pool.
_STARTED = 16  # 1 once the workers have been created.
_NEXT_ID = 24  # The counter from which each new worker takes its number.
_STATE = 64  # Bits 32 and up count the launches, bit 31 is `_OPEN`, and the rest count the workers in the launch.
_DISMISSED = 72  # 1 from `dismiss_workers` until the next launch. Spinning workers already watch this cache line.
_KERNEL, _BUFFERS, _TASKS, _GRAIN, _SCRATCH, _SCRATCH_STRIDE, _PARTS = range(128, 184, 8)  # The current launch.
_SLEEPERS = 192  # The number of workers that wait on the condition variable.
_MUTEX, _CONDITION = 256, 384  # glibc and musl both initialise these to all zeros, which is how the pool starts.
_CURSORS = abi.pool_size(0)  # The first unclaimed task of each part, `_CURSOR_STRIDE` bytes apart.

_CURSOR_STRIDE = 64
_OPEN = 1 << 31  # This bit of `_STATE` is set while workers may join the current launch.
_SPINS_BEFORE_SLEEP = 1 << 14  # An idle worker checks this many times for a launch before it sleeps.
_SPINS_BEFORE_YIELD = 1 << 10  # A spinning thread offers its core to other threads once in this many checks.
_ROW_HEADER_WORDS = 4  # The words of a launch table's row that come before its buffers.


def runtime(machine: Machine) -> Unit:
    """Emit the runtime as a unit of its own, which exports the function `abi.LAUNCH`."""
    unit = Unit(machine)
    work = _emit_work(unit.define("work", [POINTER, I64]))
    worker = _emit_worker(unit.define("worker", [POINTER], POINTER), work)
    borrowed = _emit_borrowed(unit.define("borrowed", [POINTER]), work)
    _emit_launch(unit.define(abi.LAUNCH, [POINTER, POINTER, POINTER, I64, POINTER, POINTER]), work, worker, borrowed)
    return unit


def dismiss_workers(pool: Value) -> None:
    """Emit, into a program, the store that makes the pool's idle workers stop spinning and sleep until the next launch.

    It is only a hint, which no launch depends on, so a program need not own the pool to give it.
    """
    _PoolFields(pool).set(_DISMISSED, 1)


class _PoolFields:
    """Emits atomic accesses to the fields of the pool at `pointer`."""

    def __init__(self, pointer: Value) -> None:
        self.b, self.pointer = pointer.builder, pointer

    def at(self, field: Operand) -> Value:
        return self.b.offset(self.pointer, field)

    def get(self, field: Operand, type: Type = I64) -> Value:
        return self.b.effect("load", type, self.at(field), data="seq_cst")

    def set(self, field: Operand, value: Operand) -> None:
        self.b.effect("store", VOID, self.at(field), self.b.as_value(value, I64), data="release")

    def add(self, field: int, amount: int) -> Value:
        """Add `amount` to a field, and return the field's previous value."""
        return self.b.effect("atomicrmw", I64, self.at(field), self.b.constant(I64, amount), data="add")

    def compare_and_swap(self, field: Operand, old: Operand, new: Operand) -> Value:
        """Set a field to `new` if it holds `old`, and return whether it did."""
        return self.b.effect("cmpxchg", BOOL, self.at(field), self.b.as_value(old, I64), self.b.as_value(new, I64))

    def pthread(self, function: str, *fields: int) -> None:
        """Call `pthread_<function>` with the addresses of `fields`."""
        self.b.call(f"pthread_{function}", *map(self.at, fields), result=I32)


def _part_start(part: Value, tasks: Value, parts: Value) -> Value:
    """Return the first task of `part`, when `tasks` are cut into `parts` that are nearly equal."""
    return tasks * part / parts


def _spin_once(b: Builder, spins: Value) -> None:
    """Emit one turn of a spin loop: the processor's spin hint, and every so often a yield to the operating system."""
    if b.machine.is_x86:
        b.call("llvm.x86.sse2.pause")
    else:
        b.call("llvm.aarch64.hint", b.constant(I32, 1))
    with b.when((spins % _SPINS_BEFORE_YIELD).eq(_SPINS_BEFORE_YIELD - 1)):
        b.call("sched_yield", result=I32)


def _emit_work(b: Builder) -> Function:
    """Emit `work(pool, thread)`, which claims and computes tasks of the current launch until none are unclaimed."""
    pool, thread = _PoolFields(b.parameters[0]), b.parameters[1]
    kernel, buffers = pool.get(_KERNEL, POINTER), pool.get(_BUFFERS, POINTER)
    tasks, grain, parts = map(pool.get, (_TASKS, _GRAIN, _PARTS))
    scratch = b.offset(pool.get(_SCRATCH, POINTER), thread * pool.get(_SCRATCH_STRIDE))
    b.store(scratch, b.constant(I64, 0))  # A kernel may rely on the first word being zero when a launch starts.
    # A small launch has fewer parts than there are threads, and the threads without a part do nothing.
    with b.loop(0, b.select(thread < parts, parts, 0)) as turn:
        part = (thread + turn) % parts
        cursor, end = part * _CURSOR_STRIDE + _CURSORS, _part_start(part + 1, tasks, parts)
        with b.forever():
            begin = pool.get(cursor)
            b.leave_if(begin >= end)
            claimed = b.minimum(begin + b.maximum(grain, (end - begin) >> 1), end)
            with b.when(pool.compare_and_swap(cursor, begin, claimed)):
                b.call(kernel, buffers, begin, claimed, scratch)
    return b.function


def _emit_worker(b: Builder, work: Function) -> Function:
    """Emit `worker(pool)`, a worker thread's main function, which waits for each launch and joins it."""
    pool = _PoolFields(b.parameters[0])
    thread = pool.add(_NEXT_ID, 1) + 1
    last_launch = b.variable(b.constant(I64, 0))

    def has_new_launch() -> Value:
        return (pool.get(_STATE) >> 32).ne(last_launch.get())

    with b.forever():
        with b.loop(0, _SPINS_BEFORE_SLEEP) as spins:
            b.leave_if(has_new_launch() | pool.get(_DISMISSED).ne(0))
            _spin_once(b, spins)
        with b.when(~has_new_launch()):
            pool.pthread("mutex_lock", _MUTEX)
            pool.add(_SLEEPERS, 1)
            with b.forever():
                b.leave_if(has_new_launch())
                pool.pthread("cond_wait", _CONDITION, _MUTEX)
            pool.add(_SLEEPERS, -1)
            pool.pthread("mutex_unlock", _MUTEX)
        # The caller does not reuse the launch's fields while any worker is counted in `_STATE`. A worker that arrives
        # after the launch has closed must not read them.
        state = pool.add(_STATE, 1)
        last_launch.set(state >> 32)
        with b.when((state & _OPEN).ne(0)):
            b.call(work, pool.pointer, thread)
        pool.add(_STATE, -1)
    b.ret(pool.pointer)
    return b.function


def _emit_borrowed(b: Builder, work: Function) -> Function:
    """Emit `borrowed(pool)`, which each thread of an OpenMP parallel region runs."""
    pool = _PoolFields(b.parameters[0])
    thread = b.call(pool.get(_THREAD_NUMBER, POINTER), result=I32)
    b.call(work, pool.pointer, thread.to(I64))
    return b.function


def _emit_launch(b: Builder, work: Function, worker: Function, borrowed: Function) -> None:
    """Emit `launch(frame, kernels, table, count, buffers, serial_scratch)`, which runs a table's `count` rows in order.

    `kernels` is the array of functions that the rows refer to by number. `buffers` has room for any row's addresses.
    A parallel kernel finds its scratch through the frame, even if it has to run on one thread.
    """
    b.function.exported = True
    frame, kernels, rows, count, buffers, serial_scratch = b.parameters

    def word(table: Value, number: Operand, type: Type = I64) -> Value:
        return b.load(b.offset(table, number, I64), type)

    pool, scratch = _PoolFields(word(frame, Frame.POOL, POINTER)), word(frame, Frame.SCRATCH, POINTER)
    threads, next_row = pool.get(_THREADS), b.variable(rows)
    with b.loop(0, count):
        row = next_row.get()
        number, tasks, grain, buffer_count = (word(row, field) for field in range(_ROW_HEADER_WORDS))
        kernel, places = word(kernels, number, POINTER), b.offset(row, _ROW_HEADER_WORDS, I64)
        next_row.set(b.offset(places, buffer_count * 2, I64))
        with b.loop(0, buffer_count) as argument:
            base = word(frame, word(places, argument * 2), POINTER)
            b.store(b.offset(buffers, argument, I64), b.offset(base, word(places, argument * 2 + 1)))

        # If another caller is using the pool, this caller runs the kernel on its own thread instead of waiting.
        has_pool = b.variable((grain > 0) & (threads > 1))
        with b.when(has_pool.get()):
            has_pool.set(pool.compare_and_swap(_OWNED, 0, 1))
        with b.when(has_pool.get()):
            stride = word(frame, Frame.SCRATCH_STRIDE)
            parts = b.minimum(threads, (tasks + grain - 1) / grain)
            launch = {_KERNEL: kernel, _BUFFERS: buffers, _TASKS: tasks, _GRAIN: grain, _PARTS: parts}
            for field, value in (launch | {_SCRATCH: scratch, _SCRATCH_STRIDE: stride}).items():
                pool.set(field, value)
            with b.loop(0, parts) as part:
                pool.set(part * _CURSOR_STRIDE + _CURSORS, _part_start(part, tasks, parts))
            with b.when(pool.get(_PARALLEL).eq(0)):
                _run_on_pool(b, pool, work, worker, threads)
            with b.otherwise():
                # Every region asks for all the threads, because libgomp ends those that a smaller region leaves out.
                team, flags = threads.to(I32), b.constant(I32, 0)
                b.call(pool.get(_PARALLEL, POINTER), b.address_of(borrowed), pool.pointer, team, flags)
            pool.set(_OWNED, 0)
        with b.otherwise():
            own_scratch = b.select(grain > 0, scratch, serial_scratch)
            b.store(own_scratch, b.constant(I64, 0))
            b.call(kernel, buffers, b.constant(I64, 0), tasks, own_scratch)


def _run_on_pool(b: Builder, pool: _PoolFields, work: Function, worker: Function, threads: Value) -> None:
    """Open the launch that the pool's fields describe, work on it, and wait until every worker has left it."""
    pool.set(_DISMISSED, 0)
    pool.add(_STATE, (1 << 32) + _OPEN)
    with b.when(pool.get(_STARTED).eq(0), rarely=True):
        pool.set(_STARTED, 1)
        # A failure to create a worker is harmless, because the other threads take over its part.
        with b.loop(1, threads):
            b.call("pthread_create", b.stack(8), b.constant(POINTER, 0), b.address_of(worker), pool.pointer, result=I32)
    with b.when(pool.get(_SLEEPERS) > 0):
        # A worker holds the mutex from its last check until it waits, so after this none can miss the broadcast.
        pool.pthread("mutex_lock", _MUTEX)
        pool.pthread("mutex_unlock", _MUTEX)
        pool.pthread("cond_broadcast", _CONDITION)
    b.call(work, pool.pointer, b.constant(I64, 0))
    pool.add(_STATE, -_OPEN)
    with b.loop(0, 1 << 62) as spins:
        b.leave_if((pool.get(_STATE) & (_OPEN - 1)).eq(0))
        _spin_once(b, spins)
