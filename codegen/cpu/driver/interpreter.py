"""The code that runs every plan's bytecode. It is the C ABI, and calls only what the context and the pool point to.

    int64_t hybrid_prepare(int64_t *context, const int64_t *dims);
    int64_t hybrid_run(int64_t *context, const int64_t *dims, void *const *buffers);
    int64_t hybrid_resume(int64_t *context);

Each returns a `Status`. A context serves one call at a time; `Image` and `Context` say how to make one. `dims` holds
the inputs' shapes, end to end. `hybrid_prepare` checks them, and leaves the outputs' shapes and the workspace's size in
the context. `hybrid_run` does that too, unless the shapes are those of last time, and then runs the body. `buffers`
holds the workspace, the inputs, and those outputs whose sizes do not come from data. The others end up in rooms, which
the context keeps from call to call; to take one away, set its size to 0.

The driver never allocates and never calls back. It pauses when it needs memory or a host function, and now and then in
a loop. The caller then resumes it, or gives the call up; either way the context can be used again.
"""

from __future__ import annotations

from typing import NamedTuple

from hybrid.codegen.cpu.driver.bytecode import ARITHMETIC, LARGEST, Launch, Op, Turn
from hybrid.codegen.cpu.driver.float_mode import FloatMode
from hybrid.codegen.cpu.driver.image import Context, Status
from hybrid.codegen.cpu.driver.layout import MAX_ARGUMENTS, Pool
from hybrid.codegen.cpu.driver.pool import Job, pool_functions, release, try_to_take
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Operand, Value, Variable, module
from hybrid.codegen.cpu.targets import Target

_RUNNING = -1
_LEAST_CYCLES = 50  # of a launch or a turn
_CYCLES_PER_PAUSE = 100_000_000


class Driver(NamedTuple):
    target: Target

    @property
    def symbol(self) -> str:
        return "hybrid_run"

    def text(self) -> str:
        return module([_prepare(), _run(), _Resume(self.target).written(), *pool_functions(self.target)], 0)


def _prepare() -> tuple[Function, Operand]:
    f = Function("hybrid_prepare", ["ptr", "ptr"], "i64")
    context, dims = f.parameters
    stale, status = Variable(f.get(context, Context.PREPARED) ^ 1), f.variable(Status.DONE)
    for axis in f.loop(0, f.get(context, Context.EXTENT_COUNT), carry=[stale]):
        extent = f.get(dims, axis)
        stale.value |= extent ^ f.get(context, axis + Context.EXTENTS)
        f.put(context, axis + Context.EXTENTS, extent)
    with f.when(stale.value.ne(0), [status]):
        f.put(context, Context.POSITION, f.get(context, Context.PRELUDE))
        status.value = f.call("hybrid_resume", context, result="i64")
        f.put(context, Context.PREPARED, status.value.eq(Status.DONE).convert("zext", "i64"))
    return f, status.value


def _run() -> tuple[Function, Operand]:
    f = Function("hybrid_run", ["ptr", "ptr", "ptr"], "i64")
    context, dims, buffers = f.parameters
    status = Variable(f.call("hybrid_prepare", context, dims, result="i64"))
    with f.when(status.value.eq(Status.DONE), [status]):
        addresses = f.at(context, f.get(context, Context.EXTENT_COUNT) + Context.EXTENTS, "i64")
        for number in f.loop(0, f.get(context, Context.BUFFER_COUNT)):
            f.put(addresses, number, f.get(buffers, number))
        f.put(context, Context.POSITION, 0)
        f.put(context, Context.FAILED, 0)
        status.value = f.call("hybrid_resume", context, result="i64")
    return f, status.value


class _Resume:
    """The loop over instructions."""

    def __init__(self, target: Target) -> None:
        self.f = f = Function("hybrid_resume", ["ptr"], "i64")
        (self.context,) = f.parameters
        self.mode, self.clock = FloatMode(f, target), self.get(Context.CLOCK, "ptr")
        self.position, self.status = Variable(self.get(Context.POSITION)), f.variable(_RUNNING)
        self.spent = f.variable(0)

    def get(self, register: Int, element: str = "i64") -> Value:
        return self.f.get(self.context, register, element)

    def operand(self, word: Int, element: str = "i64") -> Value:
        """The register that a word of the instruction names."""
        return self.get(self.f.get(self.words, word), element)

    def written(self) -> tuple[Function, Operand]:
        f, position, status = self.f, self.position, self.status
        code, changing = self.get(Context.CODE, "ptr"), [position, status, self.spent, self.mode.current]
        with f.when(self.clock.ne(0)):
            f.put(self.clock, 0, f.call("llvm.readcyclecounter", result="i64"))
        with f.repeat(changing) as again:
            self.words = f.at(code, position.value, "i64")
            op, target = f.get(self.words, 0), f.get(self.words, 1)
            position.value += 4
            with f.when(op <= Op.READ, [status]):
                f.put(self.context, target, self._computed(op))
            with f.when(op.eq(Op.LAUNCH), changing):
                self._launch(target)
            with f.when(op.eq(Op.JUMP), [position]):
                position.value = f.select(self.operand(2).eq(0), target, position.value)
            with f.when(op.eq(Op.TURN), changing):
                self._turn(target)
            with f.when(op >= Op.STOP, [status]), f.when(self.operand(2).ne(0), [status]):
                self._stop(op - Op.STOP, target, self.operand(3))
            again.value = status.value.eq(_RUNNING)
        f.put(self.context, Context.POSITION, position.value)
        self.mode.flush(f.constant(0, "i64"))
        return f, status.value

    def _stop(self, status: Int, subject: Int, detail: Int = 0) -> None:
        self.f.put(self.context, Context.SUBJECT, subject)
        self.f.put(self.context, Context.DETAIL, detail)
        self.status.value = self.f.like(status, "i64")

    def _computed(self, op: Value) -> Value:
        """Where Python's integers would grow past 64 bits, the call ends."""
        f, a, b = self.f, self.operand(2), self.operand(3)
        result, overflows = Variable(f.minimum(a, b)), f.variable(0, "i1")
        simple = {"max": f.maximum(a, b), "less": a < b, "equal": a.eq(b)}
        for name, value in simple.items():
            result.value = f.select(op.eq(ARITHMETIC[name]), value.convert("zext", "i64"), result.value)
        for name in ("add", "sub", "mul"):
            chosen = op.eq(ARITHMETIC[name])
            pair = f.call(f"llvm.s{name}.with.overflow.i64", a, b, result="{ i64, i1 }")
            result.value = f.select(chosen, f.here(f"extractvalue {pair}, 0", "i64"), result.value)
            overflows.value |= chosen & f.here(f"extractvalue {pair}, 1", "i1")
        with f.when(overflows.value, [self.status]):
            self._stop(Status.TOO_LARGE, 0)
        with f.when(op.eq(ARITHMETIC["div"]), [result]):
            x, y = self._magnitudes()
            negative = (a ^ b) < 0
            quotient = f.binary("udiv", f.select(negative, x + y - 1, x), f.intrinsic("umax", y, 1))
            result.value = f.select(y.eq(0), 0, f.select(negative, -quotient, quotient))
        with f.when(op.eq(ARITHMETIC["gcd"]), [result]):
            result.value, y = self._magnitudes()
            rest = Variable(y)
            with f.when(y.ne(0), [result, rest]), f.repeat([result, rest]) as again:
                result.value, rest.value = rest.value, f.binary("urem", result.value, rest.value)
                again.value = rest.value.ne(0)
        with f.when(op.eq(Op.READ), [result]):
            result.value = f.load(f.at(self.operand(2, "ptr"), b, "i8"), "i64")
        return result.value

    def _magnitudes(self) -> tuple[Value, Value]:
        """Loaded afresh, which keeps a division from being hoisted to where every instruction would pay for it."""
        a, b = self.operand(2), self.operand(3)
        return self.f.maximum(a, -a), self.f.maximum(b, -b)

    def _turn(self, head: Value) -> None:
        f, turn = self.f, self.operand(2)
        self.position.value += Turn.LENGTH - 4
        with f.when(turn < self.operand(3), [self.position, self.status, self.spent]):
            f.put(self.context, f.get(self.words, Turn.COUNTER), turn)
            f.put(self.context, f.get(self.words, 2), turn + 1)
            self.position.value, self.spent.value = head, self.spent.value + _LEAST_CYCLES
            pauses = f.get(self.words, Turn.MAY_PAUSE).ne(0) & (self.spent.value > _CYCLES_PER_PAUSE)
            self.status.value = f.select(pauses, Status.TURNING, self.status.value)

    def _launch(self, step: Value) -> None:
        f, status, start = self.f, self.status, self.position.value - 4
        count, units = f.get(self.words, Launch.ARGUMENTS), self.operand(Launch.UNITS)
        cycles = f.minimum(f.maximum(self.operand(3), _LEAST_CYCLES), LARGEST >> 24)
        left = self.get(Context.BUDGET) - cycles
        self.position.value = start + count * 2 + Launch.HEADER
        with f.when((units > 0) & (left < 0), [status, self.position]):
            f.put(self.context, Context.BUDGET, cycles)
            self.position.value = f.like(start, "i64")
            self._stop(Status.OVER_BUDGET, step)
        with f.when((units > 0) & (left >= 0), [status, self.spent, self.mode.current]):
            f.put(self.context, Context.BUDGET, left)
            self.spent.value += cycles
            self._run_kernel(count, units)
            with f.when(self.clock.ne(0)):
                now = f.call("llvm.readcyclecounter", result="i64")
                f.put(self.clock, step + 1, f.get(self.clock, step + 1) + now - f.get(self.clock, 0))
                f.put(self.clock, 0, now)
            with f.when(self.get(Context.FAILED).ne(0), [status]):
                self._stop(Status.BAD_INDEX, step)

    def _run_kernel(self, count: Value, units: Value) -> None:
        f, tasks, pool = self.f, self.operand(Launch.TASKS), self.get(Context.POOL, "ptr")
        shares = f.variable(0, "i1")
        with f.when(tasks > 1, [shares]):  # while another call has the pool, this one works alone
            shares.value = try_to_take(f, pool)
        addresses = f.select(shares.value, f.at(pool, Pool.ARGUMENTS, "i64"), f.stack("i64", MAX_ARGUMENTS))
        for slot in f.loop(0, count):
            word = slot * 2 + Launch.HEADER
            f.put(addresses, slot, self.operand(word) + self.operand(word + 1))
        function, integers = self.operand(2, "ptr"), f.at(addresses, f.get(self.words, Launch.ADDRESSES), "i64")
        scratch = f.at(self.operand(Launch.SCRATCH_BASE, "ptr"), self.operand(Launch.SCRATCH_OFFSET), "i8")
        # Last, since nothing overlaps with a change of mode.
        self.mode.flush(flushes := f.get(self.words, Launch.FLUSHES_DENORMALS))
        with f.when(shares.value):
            Job(
                function=function,
                integers=integers,
                units=units,
                tasks=tasks,
                threads=f.minimum(self.get(Context.THREADS), tasks),
                flushes_denormals=flushes,
                scratch=scratch,
                scratch_bytes=self.operand(Launch.SCRATCH_BYTES),
                status=self.context,
            ).share(f, pool)
            release(f, pool)
        with f.when(~shares.value):
            f.put(scratch, 0, 0)
            f.call(function, addresses, integers, 0, units, scratch, self.context)
