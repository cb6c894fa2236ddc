"""The native code that runs a whole plan in one call, and the thread pool's workers.

The caller walks a table of steps. For a parallel step it hands each thread a range of tasks. A thread
takes tasks from the front of its own range, then from the back of the others', and the step ends when all
its tasks are done: a worker that is asleep or descheduled holds nobody up. All structures are arrays of
64-bit words, at the positions that the enums give.
"""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from hybrid.codegen.cpu.llvm.emitter import Function, Int, Operand, Value, Variable, module
from hybrid.codegen.cpu.targets import Target

MAX_ADDRESSES = 64  # of one kernel
NOT_CONTIGUOUS = -1  # what a call returns for an array that it cannot use; n > 0 is an index error in step n - 1
_NUMPY_DATA, _NUMPY_FLAGS = 0, 6  # words after the object header, as NumPy's public C ABI fixes them
_SPINS_PER_YIELD = 512


class Table(IntEnum):
    """A bound plan. Its steps follow the header."""

    POOL = 0
    THREADS = 1
    STEPS = 2
    SCRATCH_OFFSET = 3  # in the workspace, in bytes
    SCRATCH_BYTES = 4  # for each thread
    RELEASES_GIL = 5
    CLOCK = 6  # if not null, gets the cycle counter before the first step and after each
    HEADER = 7


class Record(IntEnum):
    """One step. A (base, offset) pair follows for each address, then the kernel's integers.

    Base 0 is the workspace and base n the call's n-th array. For base -1 the offset is itself the address.
    """

    LENGTH = 0
    FUNCTION = 1
    UNITS = 2
    TASKS = 3
    FLUSHES_DENORMALS = 4
    ADDRESSES = 5
    HEADER = 6


class Workspace(IntEnum):
    """What one call works in. The bases follow, and after them the arena and the scratch memory."""

    FAILED = 0
    INDEX = 1
    LIMIT = 2
    BASES = 8


class Pool(IntEnum):
    """Words that different threads write are a cache line or two apart."""

    WORKERS = 0
    SPINS = 1
    YIELD = 2  # the system's function that gives up the core
    TAKEN = 16
    UNFINISHED = 32
    RECORD = 48  # the current job, up to its addresses
    STATUS = 49
    SCRATCH = 50
    SCRATCH_BYTES = 51
    THREADS = 52
    ADDRESSES = 53
    SEATS = 128


class Seat(IntEnum):
    """One for each thread; the caller has the first."""

    RANGE = 0  # the next task in the low half, and the end in the high half
    ASLEEP = 1
    LOCK = 2
    POOL = 3
    NUMBER = 4
    LENGTH = 16


def _atomic_load(f: Function, words: Value, position: Int) -> Value:
    return f.here(f"load atomic i64, {f.at(words, position, 'i64')} seq_cst, align 8", "i64")


def _atomic(f: Function, op: str, words: Value, position: Int, operand: Int) -> Value:
    """Gives the value before."""
    return f.here(f"atomicrmw {op} {f.at(words, position, 'i64')}, {f.like(operand, 'i64')} seq_cst", "i64")


def _swap_if(f: Function, word: Value, expected: Value, new: Value) -> Value:
    pair = f.here(f"cmpxchg {word}, {expected}, {new} seq_cst seq_cst", "{ i64, i1 }")
    return f.here(f"extractvalue {pair}, 1", "i1")


def _has_tasks(tasks: Value) -> Value:
    return (tasks & 0xFFFFFFFF) < tasks >> 32


def _seat(f: Function, pool: Value, number: Int) -> Value:
    return f.at(pool, number * int(Seat.LENGTH) + int(Pool.SEATS), "i64")


class Runner(NamedTuple):
    """The module. `symbol` has the signature of a CPython fast-call builtin: (table, workspace, *arrays)."""

    target: Target
    object_header_bytes: int

    @property
    def symbol(self) -> str:
        return f"run_plan_{self.object_header_bytes}"

    def text(self) -> str:
        functions = [self._entry(), self._walk(), self._share(), self._work(), self._worker(), self._spin()]
        return module(functions, 0)

    def _entry(self) -> tuple[Function, Operand]:
        f = Function(self.symbol, ["ptr", "ptr", "i64"], "ptr")
        _, arguments, count = f.parameters

        def fields(position: Int) -> Value:
            return f.at(f.get(arguments, position, "ptr"), self.object_header_bytes, "i8")

        table, workspace = (f.get(fields(position), _NUMPY_DATA, "ptr") for position in (0, 1))
        contiguous, result = f.variable(1, "i32"), f.variable(NOT_CONTIGUOUS)
        for position in f.loop(1, count, carry=[contiguous]):
            f.put(workspace, position + (Workspace.BASES - 1), f.get(fields(position), _NUMPY_DATA, "ptr"))
            contiguous.value &= f.load(f.at(fields(position), _NUMPY_FLAGS, "i64"), "i32")
        with f.when(contiguous.value.ne(0), [result]):
            self._start_workers(f, f.get(table, Table.POOL, "ptr"), f.get(table, Table.THREADS))
            state, releases = f.variable(0, "ptr"), f.get(table, Table.RELEASES_GIL).ne(0)
            with f.when(releases, [state]):
                state.value = f.call("PyEval_SaveThread", result="ptr")
            result.value = f.call("walk_plan", table, workspace, result="i64")
            with f.when(releases):
                f.call("PyEval_RestoreThread", state.value)
        return f, f.call("PyLong_FromLongLong", result.value, result="ptr")

    def _start_workers(self, f: Function, pool: Value, threads: Value) -> None:
        """Runs under the GIL. If a thread cannot start, the others take its tasks."""
        for number in f.loop(f.get(pool, Pool.WORKERS) + 1, threads):
            seat, lock = _seat(f, pool, number), f.call("PyThread_allocate_lock", result="ptr")
            f.call("PyThread_acquire_lock", lock, f.constant(1, "i32"), result="i32")
            for position, word in ((Seat.LOCK, lock), (Seat.POOL, pool), (Seat.NUMBER, number)):
                f.put(seat, position, word)
            f.call("PyThread_start_new_thread", Value(f, "@pool_worker", "ptr"), seat, result="i32")
            f.put(pool, Pool.WORKERS, number)

    def _walk(self) -> tuple[Function, Operand]:
        f = Function("walk_plan", ["ptr", "ptr"], "i64")
        table, workspace = f.parameters
        pool, clock = f.get(table, Table.POOL, "ptr"), f.get(table, Table.CLOCK, "ptr")
        scratch = f.at(workspace, f.get(table, Table.SCRATCH_OFFSET), "i8")
        addresses, callers_mode = f.stack("ptr", MAX_ADDRESSES), self._float_mode(f)
        record, mode, failed = Variable(f.at(table, Table.HEADER, "i64")), Variable(callers_mode), f.variable(0)

        def tick(position: Int) -> None:
            with f.when(clock.ne(0)):
                f.put(clock, position, f.call("llvm.readcyclecounter", result="i64"))

        f.put(workspace, Workspace.FAILED, 0)
        tick(0)
        for step in f.loop(0, f.get(table, Table.STEPS), carry=[record, mode, failed]):
            with f.when(failed.value.eq(0), [record, mode, failed]):
                for slot in f.loop(0, f.get(record.value, Record.ADDRESSES)):
                    pair = f.at(record.value, slot * 2 + Record.HEADER, "i64")
                    base = f.get(pair, 0)
                    relative = f.at(f.get(workspace, base + Workspace.BASES, "ptr"), f.get(pair, 1), "i8")
                    f.put(addresses, slot, f.select(base < 0, f.get(pair, 1, "ptr"), relative))
                self._enter_mode(f, mode, callers_mode, f.get(record.value, Record.FLUSHES_DENORMALS))
                # While another call has the pool, this one works alone.
                alone = f.variable(1)
                with f.when(f.get(record.value, Record.TASKS) > 1, [alone]):
                    alone.value = _atomic(f, "xchg", pool, Pool.TAKEN, 1)
                with f.when(alone.value.eq(0)):
                    f.call("share_step", table, record.value, addresses, scratch, workspace)
                    _atomic(f, "xchg", pool, Pool.TAKEN, 0)
                with f.when(alone.value.ne(0)):
                    f.put(scratch, 0, 0)
                    self._run_units(
                        f, record.value, addresses, 0, f.get(record.value, Record.UNITS), scratch, workspace
                    )
                tick(step + 1)
                failed.value = f.get(workspace, Workspace.FAILED) * (step + 1)
                record.value = f.at(record.value, f.get(record.value, Record.LENGTH), "i64")
        self._enter_mode(f, mode, callers_mode, f.constant(0, "i64"))
        return f, failed.value

    def _run_units(
        self, f: Function, record: Value, addresses: Value, begin: Int, end: Int, scratch: Value, status: Value
    ) -> None:
        integers = f.at(record, f.get(record, Record.ADDRESSES) * 2 + Record.HEADER, "i64")
        f.call(f.get(record, Record.FUNCTION, "ptr"), addresses, integers, begin, end, scratch, status)

    def _share(self) -> tuple[Function, None]:
        f = Function("share_step", ["ptr"] * 5)
        table, record, addresses, scratch, status = f.parameters
        pool, tasks = f.get(table, Table.POOL, "ptr"), f.get(record, Record.TASKS)
        threads = f.minimum(f.get(table, Table.THREADS), tasks)
        job = {
            Pool.RECORD: record,
            Pool.STATUS: status,
            Pool.SCRATCH: scratch,
            Pool.THREADS: threads,
            Pool.UNFINISHED: tasks,
        }
        for position, word in {**job, Pool.SCRATCH_BYTES: f.get(table, Table.SCRATCH_BYTES)}.items():
            f.put(pool, position, word)
        for slot in f.loop(0, f.get(record, Record.ADDRESSES)):
            f.put(pool, slot + Pool.ADDRESSES, f.get(addresses, slot, "ptr"))
        for number in f.loop(0, threads):
            share = tasks * number // threads | tasks * (number + 1) // threads << 32
            f.do(f"store atomic {share}, {_seat(f, pool, number)} release, align 8")
        f.do("fence seq_cst")  # a worker either sees its tasks, or is seen to be asleep
        for number in f.loop(1, threads):
            seat = _seat(f, pool, number)
            with (
                f.when(_atomic_load(f, seat, Seat.ASLEEP).ne(0)),
                f.when(_atomic(f, "xchg", seat, Seat.ASLEEP, 0).ne(0)),
            ):
                f.call("PyThread_release_lock", f.get(seat, Seat.LOCK, "ptr"))
        f.call("take_tasks", pool, 0)
        spins = f.variable(0)
        with f.repeat([spins]) as again:
            again.value = _atomic_load(f, pool, Pool.UNFINISHED).ne(0)
            self._relax(f, pool, spins, again.value)
        return f, None

    def _work(self) -> tuple[Function, None]:
        """A task that is claimed and not yet reported keeps the job alive, so the job is read only after a claim."""
        f = Function("take_tasks", ["ptr", "i64"])
        pool, me = f.parameters
        own_mode = self._float_mode(f)
        mode, done, distance, threads = Variable(own_mode), f.variable(0), f.variable(0), f.variable(1)
        with f.repeat([mode, done, distance, threads]) as again:
            other = me + distance.value
            seat = _seat(
                f, pool, f.select((distance.value > 0) & (other >= threads.value), other - threads.value, other)
            )
            tasks = _atomic_load(f, seat, Seat.RANGE)
            available, own = _has_tasks(tasks), distance.value.eq(0)
            with f.when(available, [mode, done, threads]):
                rest = f.select(own, tasks + 1, tasks - (1 << 32))
                with f.when(_swap_if(f, seat, tasks, rest), [mode, done, threads]):
                    task, record = f.select(own, tasks & 0xFFFFFFFF, rest >> 32), f.get(pool, Pool.RECORD, "ptr")
                    units, count = f.get(record, Record.UNITS), f.get(record, Record.TASKS)
                    scratch = f.at(f.get(pool, Pool.SCRATCH, "ptr"), f.get(pool, Pool.SCRATCH_BYTES) * me, "i8")
                    self._enter_mode(f, mode, own_mode, f.get(record, Record.FLUSHES_DENORMALS))
                    with f.when(done.value.eq(0)):
                        f.put(scratch, 0, 0)
                    span = (units * task // count, units * (task + 1) // count)
                    self._run_units(
                        f, record, f.at(pool, Pool.ADDRESSES, "i64"), *span, scratch, f.get(pool, Pool.STATUS, "ptr")
                    )
                    done.value, threads.value = done.value + 1, f.get(pool, Pool.THREADS)
            # The caller's job lasts until it leaves; a worker without a claim cannot know whose job it sees.
            with f.when(me.eq(0), [threads]):
                threads.value = f.get(pool, Pool.THREADS)
            distance.value += (~available).convert("zext", "i64")
            again.value = distance.value < threads.value
        self._enter_mode(f, mode, own_mode, f.constant(0, "i64"))
        _atomic(f, "sub", pool, Pool.UNFINISHED, done.value)
        return f, None

    def _worker(self) -> tuple[Function, None]:
        f = Function("pool_worker", ["ptr"])
        (seat,) = f.parameters
        pool, me, spins = f.get(seat, Seat.POOL, "ptr"), f.get(seat, Seat.NUMBER), f.variable(0)
        self._set_float_mode(f, self._float_mode(f) & ~self._flush_bits)  # a new thread inherits its parent's mode
        with f.repeat([spins]):
            busy = _has_tasks(_atomic_load(f, seat, Seat.RANGE))
            with f.when(busy, [spins]):
                f.call("take_tasks", pool, me)
                spins.value = f.constant(0, "i64")
            self._relax(f, pool, spins, ~busy)
            with f.when(spins.value > f.get(pool, Pool.SPINS), [spins]):
                _atomic(f, "xchg", seat, Seat.ASLEEP, 1)
                # Whoever clears ASLEEP decides: the caller then releases the lock, and the worker does not wait.
                waits = Variable(~_has_tasks(_atomic_load(f, seat, Seat.RANGE)))
                with f.when(~waits.value, [waits]):
                    waits.value = _atomic(f, "xchg", seat, Seat.ASLEEP, 0).eq(0)
                with f.when(waits.value):
                    f.call("PyThread_acquire_lock", f.get(seat, Seat.LOCK, "ptr"), f.constant(1, "i32"), result="i32")
                spins.value = f.constant(0, "i64")
        return f, None

    def _spin(self) -> tuple[Function, None]:
        """Waits as a worker does, so that the runtime can time it."""
        f = Function("pool_spin", ["ptr", "i64"])
        pool, count = f.parameters
        spins = f.variable(0)
        for _ in f.loop(0, count, carry=[spins]):
            self._relax(f, pool, spins, _atomic_load(f, pool, Pool.UNFINISHED) >= 0)
        return f, None

    def _relax(self, f: Function, pool: Value, spins: Variable, waiting: Value) -> None:
        """One turn of a wait. Now and then it yields, in case the thread that it waits for needs this core."""
        with f.when(waiting, [spins]):
            spins.value += 1
            if self.target.arch == "x86_64":
                f.call("llvm.x86.sse2.pause")
            elif self.target.arch == "aarch64":
                f.call("llvm.aarch64.isb", f.constant(15, "i32"))
            with f.when((spins.value & _SPINS_PER_YIELD - 1).eq(0)):
                f.call(f.get(pool, Pool.YIELD, "ptr"))

    # Denormals can make a multiplication a hundred times slower, so most contractions treat them as 0.

    @property
    def _flush_bits(self) -> int:
        return {"x86_64": 0x8040, "aarch64": 1 << 24}.get(self.target.arch, 0)

    def _float_mode(self, f: Function) -> Value:
        if self.target.arch == "x86_64":
            word = f.stack("i32", 1)
            f.call("llvm.x86.sse.stmxcsr", word)
            return f.load(word, "i32").convert("zext", "i64")
        return f.call("llvm.aarch64.get.fpcr", result="i64") if self.target.arch == "aarch64" else f.constant(0, "i64")

    def _set_float_mode(self, f: Function, mode: Value) -> None:
        if self.target.arch == "x86_64":
            word = f.stack("i32", 1)
            f.store(mode.convert("trunc", "i32"), word)
            f.call("llvm.x86.sse.ldmxcsr", word)
        elif self.target.arch == "aarch64":
            f.call("llvm.aarch64.set.fpcr", mode)

    def _enter_mode(self, f: Function, mode: Variable, plain: Value, flush: Value) -> None:
        wanted = f.select(flush.ne(0), plain | self._flush_bits, plain)
        with f.when(wanted.ne(mode.value)):
            self._set_float_mode(f, wanted)
        mode.value = wanted
