"""What every CPU schedule has in common: the kernel's calling convention, and how its work divides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, ClassVar, NamedTuple, Protocol

from hybrid.codegen.cpu.counts import Dims, Number, choose, counted, minimum
from hybrid.codegen.cpu.llvm.emitter import Function, Int, Value, ceildiv, module
from hybrid.codegen.cpu.llvm.points import Point
from hybrid.codegen.cpu.schedules.openings import FOLLOWING_WORDS, Following, Opening
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.base.dtypes import Array
from hybrid.ir.kernel.kernels import Kernel, Routine

CACHE_LINE = 64
SCRATCH_HEADER = CACHE_LINE  # its first word is 0 when a thread starts on a launch


class Module(Protocol):
    """LLVM IR that defines the function `symbol`. The symbol changes whenever the text would."""

    @property
    def symbol(self) -> str: ...

    def text(self) -> str: ...


class Arrangement(Protocol):
    """An order for a constant's elements. It is plain data, and kernels with equal ones share a copy."""

    @property
    def length(self) -> int: ...

    def pack(self, constant: Array, out: Array) -> None:
        """Fills `out`, which has `length` elements."""

    def unpack(self, packed: Array) -> Array:
        """The constant again, in one row."""


class Launch(NamedTuple):
    """One run of a kernel. Its `units` are independent, and threads take them in ranges."""

    units: Number
    scratch_bytes: Number = 0  # for each thread
    parameters: tuple[Number, ...] = ()
    opening: Opening | None = None


class Frame(NamedTuple):
    """What a kernel's body starts from."""

    origin: Point
    begin: Value
    end: Value
    scratch: Value
    parameters: Sequence[Value]
    helpers: Sequence[Value]
    following: Following | None

    def divided(self, lengths: Sequence[Int]) -> list[Value]:
        """The addresses of arrays of so many bytes each, one after the other in the scratch memory."""
        return [self.origin.f.at(self.scratch, start, "i8") for start in accumulate(lengths[:-1], initial=0)]

    @contextmanager
    def unless_prepared(self, key: Int) -> Iterator[None]:
        """A block that fills the scratch memory for `key`, and is skipped if this thread last did just that."""
        f = self.origin.f
        prepared = f.at(self.scratch, -SCRATCH_HEADER, "i8")
        with f.when(f.load(prepared, "i64").ne(key + 1)):
            yield
            f.put(prepared, 0, key + 1)


class Schedule(ABC):
    """A kernel's loops for one target. Making one is cheap: IR is written only when `text` is called.

    The function is `void (ptr addresses, ptr integers, i64 begin, i64 end, ptr scratch, ptr status)`.
    Addresses are the buffers, then the `helpers`; integers are the kernel's dims, then the launch's parameters.
    With `streamed`, the slot of weights that come from memory panel by panel, a `Following` comes last.
    """

    parameter_count: ClassVar[int] = 0

    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.kernel, self.target = kernel, target
        self.helpers: Sequence[Module] = ()
        self.flushes_denormals = False
        self.streamed: int | None = None

    @property
    def symbol(self) -> str:
        return f"kernel_{self.target.isa}_{self.kernel.digest[:32]}"

    def text(self) -> str:
        f = Function(self.symbol, ["ptr", "ptr", "i64", "i64", "ptr", "ptr"])
        addresses, integers, begin, end, scratch, status = f.parameters
        buffers, dims = len(self.kernel.buffers), self.kernel.dims
        pointers = [f.get(addresses, slot, "ptr") for slot in range(buffers + len(self.helpers))]
        numbers = [f.get(integers, position) for position in range(len(dims) + self.parameter_count)]
        origin = Point(f, self.target, pointers[:buffers], status, dict(zip(dims, numbers, strict=False)))
        following = None
        if self.streamed is not None:
            threads, weights, *opening = (f.get(integers, len(numbers) + n) for n in range(FOLLOWING_WORDS))
            following = Following(threads, weights, Opening(*opening))
        scratch = f.at(scratch, SCRATCH_HEADER, "i8")
        self.emit(f, Frame(origin, begin, end, scratch, numbers[len(dims) :], pointers[buffers:], following))
        return module([(f, None)], self.target.vector_bytes)

    @abstractmethod
    def emit(self, f: Function, frame: Frame) -> None:
        """Writes the loops over the units from `frame.begin` to `frame.end`."""

    @abstractmethod
    def launch(self, dims: Dims, threads: Number) -> Launch:
        """How the work divides among at most `threads`. Sizes may be counts, so it cannot branch on them."""

    def cycles(self, dims: Dims) -> Number:
        """A rough time on one core, which decides whether threads are worth waking."""
        touched = counted(sum(buffer.length * buffer.dtype.itemsize for buffer in self.kernel.buffers), dims)
        flops = counted(self.kernel.flops, dims)
        moved = choose(flops > 0, minimum(touched, 8 * flops + 1), touched)
        return flops // max(self.target.vector_bytes // 2, 2) + moved // 64

    def arrangement(self, slot: int) -> Arrangement | None:
        """How the kernel wants a constant laid out, if not in row-major order."""
        return None


class RoutineSchedule(Schedule):
    """For a kernel that a `Routine` anchors."""

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel, target)
        assert isinstance(kernel.anchor, Routine)
        self.anchor, self.settings = kernel.anchor, dict(kernel.anchor.settings)

    def operands(self, frame: Frame) -> list[Value]:
        return [frame.origin.buffers[slot] for slot in self.anchor.slots]

    def result(self, frame: Frame) -> Value:
        return frame.origin.buffers[self.kernel.stores[0].slot]


def two_level(f: Function, begin: Value, end: Value, width: Int) -> Iterator[tuple[Value, Int]]:
    """`divmod(unit, width)` for each unit of a range, without a division for each."""
    if width == 1:
        yield from ((unit, 0) for unit in f.loop(begin, end))
        return
    for outer in f.loop(begin // width, ceildiv(end, width)):
        for inner in f.loop(f.maximum(begin - outer * width, 0), f.minimum(end - outer * width, width)):
            yield outer, inner


def padded(count: Any, multiple: Any = CACHE_LINE) -> Any:
    return ceildiv(count, multiple) * multiple
