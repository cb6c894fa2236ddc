"""The thread pool, which shares one launch among threads.

The caller hands each thread a range of tasks. A thread takes tasks from the front of its own range, then from the back
of the others', and the launch ends when all its tasks are done: a worker that is asleep or descheduled holds nobody up.
A pool is an array of 64-bit words, all 0 at first but for `SPINS` and the system's functions.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from hybrid.codegen.cpu.driver.float_mode import FloatMode
from hybrid.codegen.cpu.driver.layout import Pool, Seat
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, Variable
from hybrid.codegen.cpu.targets import Target

_SPINS_PER_YIELD = 512
_MASK_WORDS = 16  # of Linux's cpu_set_t


class Job(NamedTuple):
    """The launch that has the pool."""

    function: Value
    integers: Value
    scratch: Value
    status: Value
    units: Value
    tasks: Value
    threads: Value
    flushes_denormals: Value
    scratch_bytes: Value

    def share(self, f: Function, pool: Value) -> None:
        """Runs it to its end. The caller has taken the pool, and put the arguments there."""
        for position, word in enumerate(self, Pool.JOB):
            f.put(pool, position, word)
        f.call("pool_share", pool)


def _job(f: Function, pool: Value) -> Job:
    return Job(*(f.get(pool, Pool.JOB + n, "ptr" if n < 4 else "i64") for n in range(len(Job._fields))))


def try_to_take(f: Function, pool: Value) -> Value:
    return atomic(f, "xchg", pool, Pool.TAKEN, 1).eq(0)


def release(f: Function, pool: Value) -> None:
    atomic(f, "xchg", pool, Pool.TAKEN, 0)


def pool_functions(target: Target) -> list[tuple[Function, None]]:
    return [(write(target), None) for write in (_grow, _share, _take_tasks, _worker, _spin)]


def _atomic_load(f: Function, words: Value, position: Int) -> Value:
    return f.here(f"load atomic i64, {f.at(words, position, 'i64')} seq_cst, align 8", "i64")


def atomic(f: Function, op: str, words: Value, position: Int, operand: Int) -> Value:
    """Gives the value before."""
    return f.here(f"atomicrmw {op} {f.at(words, position, 'i64')}, {f.like(operand, 'i64')} seq_cst", "i64")


def _swap_if(f: Function, word: Value, expected: Value, new: Value) -> Value:
    pair = f.here(f"cmpxchg {word}, {expected}, {new} seq_cst seq_cst", "{ i64, i1 }")
    return f.here(f"extractvalue {pair}, 1", "i1")


def _has_tasks(tasks: Value) -> Value:
    return (tasks & 0xFFFFFFFF) < tasks >> 32


def seat_of(f: Function, pool: Value, number: Int) -> Value:
    return f.at(pool, number * int(Seat.LENGTH) + int(Pool.SEATS), "i64")


def _acquire(f: Function, pool: Value, lock: Value) -> None:
    f.call(f.get(pool, Pool.ACQUIRE, "ptr"), lock, f.constant(1, "i32"), result="i32")


@contextmanager
def rousing(f: Function, pool: Value, seat: Value) -> Iterator[None]:
    """A block that starts or wakes a worker. Linux may put that on the caller's CPU, and keep it there a second."""
    current_cpu = f.get(pool, Pool.CURRENT_CPU, "ptr")
    with f.when(current_cpu.ne(0)):
        f.put(seat, Seat.CALLERS_CPU, f.call(current_cpu, result="i32").convert("sext", "i64"))
    yield
    with f.when(current_cpu.ne(0)):  # so that a worker which is here can leave at once
        f.call(f.get(pool, Pool.YIELD, "ptr"))


def _leave_callers_cpu(f: Function, pool: Value, seat: Value) -> None:
    """By forbidding it for a moment. The system refuses that if no other is allowed."""
    with f.when((current_cpu := f.get(pool, Pool.CURRENT_CPU, "ptr")).ne(0)):
        cpu, mask = f.call(current_cpu, result="i32").convert("zext", "i64"), f.stack("i64", _MASK_WORDS)

        def affinity(function: Pool) -> Value:
            failed: Value = f.call(
                f.get(pool, function, "ptr"), f.constant(0, "i32"), 8 * _MASK_WORDS, mask, result="i32"
            )
            return failed.eq(0)

        with (
            f.when(cpu.eq(f.get(seat, Seat.CALLERS_CPU)) & (cpu < 64 * _MASK_WORDS)),
            f.when(affinity(Pool.GET_AFFINITY)),
        ):
            allowed = f.get(mask, cpu >> 6)
            f.put(mask, cpu >> 6, allowed & ~(f.constant(1, "i64") << (cpu & 63)))
            with f.when(affinity(Pool.SET_AFFINITY)):
                f.put(mask, cpu >> 6, allowed)
                affinity(Pool.SET_AFFINITY)


def _grow(target: Target) -> Function:
    """If a thread cannot start, the others take its tasks."""
    f = Function("pool_grow", ["ptr", "i64"], optimised=False)
    pool, threads = f.parameters
    for number in f.loop(f.get(pool, Pool.WORKERS) + 1, threads):
        seat, lock = seat_of(f, pool, number), f.call(f.get(pool, Pool.NEW_LOCK, "ptr"), result="ptr")
        _acquire(f, pool, lock)
        for position, word in ((Seat.LOCK, lock), (Seat.POOL, pool), (Seat.NUMBER, number)):
            f.put(seat, position, word)
        with rousing(f, pool, seat):
            f.call(f.get(pool, Pool.START_THREAD, "ptr"), Value(f, "@pool_worker", "ptr"), seat)
        f.put(pool, Pool.WORKERS, number)
    return f


def _share(target: Target) -> Function:
    f = Function("pool_share", ["ptr"])
    (pool,) = f.parameters
    job = _job(f, pool)
    with f.when(f.get(pool, Pool.WORKERS) + 1 < job.threads):
        f.call("pool_grow", pool, job.threads)
    f.put(pool, Pool.UNFINISHED, job.tasks)
    for number in f.loop(0, job.threads):
        share = job.tasks * number // job.threads | job.tasks * (number + 1) // job.threads << 32
        f.do(f"store atomic {share}, {seat_of(f, pool, number)} release, align 8")
    f.do("fence seq_cst")  # a worker either sees its tasks, or is seen to be asleep
    for number in f.loop(1, job.threads):
        seat = seat_of(f, pool, number)
        with (
            f.when(_atomic_load(f, seat, Seat.ASLEEP).ne(0)),
            f.when(atomic(f, "xchg", seat, Seat.ASLEEP, 0).ne(0)),
            rousing(f, pool, seat),
        ):
            f.call(f.get(pool, Pool.RELEASE, "ptr"), f.get(seat, Seat.LOCK, "ptr"))
    f.call("pool_take_tasks", pool, 0)
    spins = f.variable(0)
    with f.repeat([spins]) as again:
        again.value = _atomic_load(f, pool, Pool.UNFINISHED).ne(0)
        _relax(f, target, pool, spins, again.value)
    return f


def _take_tasks(target: Target) -> Function:
    """A task that is claimed and not yet reported keeps the job alive, so the job is read only after a claim."""
    f = Function("pool_take_tasks", ["ptr", "i64"])
    pool, me = f.parameters
    mode, done, distance, threads = FloatMode(f, target), f.variable(0), f.variable(0), f.variable(1)
    changing = [mode.current, done, threads]
    with f.repeat([*changing, distance]) as again:
        other = me + distance.value
        seat = seat_of(f, pool, f.select((distance.value > 0) & (other >= threads.value), other - threads.value, other))
        tasks = _atomic_load(f, seat, Seat.RANGE)
        available, own = _has_tasks(tasks), distance.value.eq(0)
        rest = f.select(own, tasks + 1, tasks - (1 << 32))
        with f.when(available, changing), f.when(_swap_if(f, seat, tasks, rest), changing):
            task, job = f.select(own, tasks & 0xFFFFFFFF, rest >> 32), _job(f, pool)
            scratch = f.at(job.scratch, job.scratch_bytes * me, "i8")
            mode.flush(job.flushes_denormals)
            with f.when(done.value.eq(0)):
                f.put(scratch, 0, 0)
            span = (job.units * task // job.tasks, job.units * (task + 1) // job.tasks)
            f.call(job.function, f.at(pool, Pool.ARGUMENTS, "i64"), job.integers, *span, scratch, job.status)
            done.value, threads.value = done.value + 1, job.threads
        # The caller's job lasts until it leaves; a worker without a claim cannot know whose job it sees.
        with f.when(me.eq(0), [threads]):
            threads.value = _job(f, pool).threads
        distance.value += (~available).convert("zext", "i64")
        again.value = distance.value < threads.value
    mode.flush(f.constant(0, "i64"))
    atomic(f, "sub", pool, Pool.UNFINISHED, done.value)
    return f


def _worker(target: Target) -> Function:
    f = Function("pool_worker", ["ptr"], optimised=False)
    (seat,) = f.parameters
    pool, me, spins = f.get(seat, Seat.POOL, "ptr"), f.get(seat, Seat.NUMBER), f.variable(0)
    FloatMode(f, target).keep_denormals()  # a new thread inherits its parent's mode
    _leave_callers_cpu(f, pool, seat)
    with f.repeat([spins]) as again:
        busy = _has_tasks(_atomic_load(f, seat, Seat.RANGE))
        with f.when(busy, [spins]):
            f.call("pool_take_tasks", pool, me)
            spins.value = f.constant(0, "i64")
        _relax(f, target, pool, spins, ~busy)
        with f.when(spins.value > f.get(pool, Pool.SPINS), [spins]):
            atomic(f, "xchg", seat, Seat.ASLEEP, 1)
            # Whoever clears ASLEEP decides: the caller then releases the lock, and the worker does not wait.
            waits = Variable(~_has_tasks(_atomic_load(f, seat, Seat.RANGE)))
            with f.when(~waits.value, [waits]):
                waits.value = atomic(f, "xchg", seat, Seat.ASLEEP, 0).eq(0)
            with f.when(waits.value):
                _acquire(f, pool, f.get(seat, Seat.LOCK, "ptr"))
                _leave_callers_cpu(f, pool, seat)
            spins.value = f.constant(0, "i64")
        again.value = _atomic_load(f, pool, Pool.STOPPING).eq(0)
    return f


def _spin(target: Target) -> Function:
    """Waits as a worker does, so that the runtime can time it."""
    f = Function("pool_spin", ["ptr", "i64"], optimised=False)
    pool, count = f.parameters
    spins = f.variable(0)
    for _ in f.loop(0, count, carry=[spins]):
        _relax(f, target, pool, spins, _atomic_load(f, pool, Pool.UNFINISHED) >= 0)
    return f


def _relax(f: Function, target: Target, pool: Value, spins: Variable, waiting: Value) -> None:
    """One turn of a wait. Now and then it yields, in case the thread that it waits for needs this core."""
    with f.when(waiting, [spins]):
        spins.value += 1
        if target.arch == "x86_64":
            f.call("llvm.x86.sse2.pause")
        elif target.arch == "aarch64":
            f.call("llvm.aarch64.isb", f.constant(15, "i32"))
        with f.when((spins.value & _SPINS_PER_YIELD - 1).eq(0)):
            f.call(f.get(pool, Pool.YIELD, "ptr"))
