"""The driver's instructions, and the context that they work on. Both are arrays of int64."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from hybrid.codegen.cpu.counts import OPERATIONS, Count, Number

LARGEST = (1 << 63) - 1
MAX_ARGUMENTS = 256  # of one kernel
ARITHMETIC = {name: number for number, name in enumerate(OPERATIONS)}


class Op(IntEnum):
    """An instruction is (op, target, a, b), where a and b are registers.

    The ops below these are `ARITHMETIC`, which sets the register `target` from a and b.
    """

    READ = 16  # sets the register `target` to the int64 at the address a + b
    JUMP = 17  # goes on at the position `target`, if a is 0
    TURN = 18  # if a is below b, counts a up and goes on at the position `target`; the rest of a `Turn` follows
    LAUNCH = 19  # runs step number `target` by the function a, for about b cycles; the rest of a `Launch` follows
    STOP = 32  # plus a status: unless a is 0, returns that, with `target` as the subject and b as the detail


class Turn(IntEnum):
    """The words of a loop's end after the first four."""

    COUNTER = 4  # the register that gets the number of the turn
    MAY_PAUSE = 5
    LENGTH = 6


class Launch(IntEnum):
    """The words of a launch after the first four. Two registers follow for each argument, which is their sum."""

    ADDRESSES = 4  # how many of the arguments, which come first, are addresses
    ARGUMENTS = 5
    FLUSHES_DENORMALS = 6
    UNITS = 7  # from here on, registers
    TASKS = 8
    SCRATCH_BASE = 9
    SCRATCH_OFFSET = 10
    SCRATCH_BYTES = 11  # for each thread
    HEADER = 12


class Status(IntEnum):
    """What the driver returns. After one of the first four pauses, `hybrid_resume` goes on."""

    DONE = 0
    NEEDS_ROOM = 1  # put the address of `detail` bytes or more, with the old contents, at `subject`, and the size next
    CALLS_HOST = 2  # carry out host call number `subject`
    TURNING = 3  # a loop has run for a while, and the caller may want to give up
    OVER_BUDGET = 4  # step number `subject` is next, and the budget now covers just that
    WRONG_SHAPE = 5  # of an input
    FAILED_CHECK = 6  # message number `subject` says which
    BAD_INDEX = 7  # in step number `subject`
    TOO_LARGE = 8  # a tensor would have `detail` bytes, or if that is 0, a size would pass 64 bits


class Context(IntEnum):
    """The first registers. The inputs' extents follow, then the buffers' addresses, and then all the others."""

    FAILED = 0  # kernels report a bad index in these three
    INDEX = 1
    LIMIT = 2
    CODE = 3  # the caller sets these five before the first call
    POOL = 4  # may be null with one thread
    THREADS = 5
    BUDGET = 6  # estimated cycles, which launches count down
    CLOCK = 7  # unless null: the cycle counter's last reading, and then a sum of cycles for each step
    WORKSPACE_BYTES = 8  # the driver sets these three for the caller
    SUBJECT = 9
    DETAIL = 10
    POSITION = 11
    PREPARED = 12  # whether the prelude has passed for the extents that are here
    PRELUDE = 13  # its position; the body is at 0
    EXTENT_COUNT = 14
    BUFFER_COUNT = 15
    EXTENTS = 16


class Place(NamedTuple):
    """A tensor, by registers. It lies at `base` plus `offset`."""

    base: int
    offset: int
    dtype: str
    shape: int  # the first of `rank`
    rank: int


class Output(NamedTuple):
    place: Place
    nbytes: int | None  # a register; None if the size comes from data, so that the output lies in a room


class Image(NamedTuple):
    """A plan as plain data, without addresses. A context starts as a copy of `registers`, with the links filled in."""

    code: Sequence[int]
    registers: Sequence[int]
    functions: dict[str, int]  # links: for each symbol, the register that takes its address
    constants: Sequence[tuple[int, int, int]]  # links: a register, for the constant at a step's number and a slot
    outputs: Sequence[Output]
    state: Sequence[int]  # the inputs that it writes to
    host_calls: Sequence[tuple[Place, Place]]  # operand and result
    dims: dict[str, int]  # their registers
    messages: Sequence[str]
    index_checks: Sequence[str]  # for each step, the source lines of the indices that it checks
    rooms: Sequence[int]  # the first register of each

    @staticmethod
    def restored(fields: Sequence[Any]) -> Image:
        """From the lists that JSON made of one."""
        image = Image(*fields)
        return image._replace(outputs=[Output(Place(*place), nbytes) for place, nbytes in image.outputs])


class Assembler:
    """Writes the body, and hoists what follows from the inputs' shapes into the prelude. Equal values are shared."""

    def __init__(self) -> None:
        self.registers = [0] * Context.EXTENTS
        self.prelude: list[int] = []
        self.body: list[int] = []
        self._literals: dict[int, int] = {}
        self._early: dict[tuple[str, int, int], Count] = {}
        self._late: dict[tuple[str, int, int], Count] = {}

    def new(self, count: int = 1) -> int:
        """The first of some fresh registers."""
        self.registers += [0] * count
        return len(self.registers) - count

    def variable(self) -> Count:
        return Count(self, self.new(), late=True)

    def register(self, number: Number) -> int:
        if isinstance(number, Count):
            return number.register
        if number not in self._literals:
            self._literals[number] = len(self.registers)
            self.registers.append(max(min(int(number), LARGEST), -LARGEST))
        return self._literals[number]

    def compute(self, op: str, a: Number, b: Number) -> Count:
        key, late = (op, self.register(a), self.register(b)), is_late(a) or is_late(b)
        known, code = (self._late, self.body) if late else (self._early, self.prelude)
        if key not in known:
            known[key] = Count(self, self.new(), late)
            code += (ARITHMETIC[op], known[key].register, *key[1:])
        return known[key]

    def emit(self, op: int, target: int, a: Number = 0, b: Number = 0, *, early: bool = False) -> None:
        (self.prelude if early else self.body).extend((int(op), target, self.register(a), self.register(b)))

    def move(self, register: int, value: Number, *, early: bool = False) -> None:
        self.emit(ARITHMETIC["add"], register, value, early=early)
        self.forget()

    def row(self, values: Iterable[Number], *, early: bool = False) -> int:
        """The first of some registers in a row, which get these values."""
        listed = list(values)
        first = self.new(len(listed))
        for register, value in enumerate(listed, first):
            self.move(register, value, early=early)
        return first

    def stop(self, status: Status, when: Number = 1, subject: int = 0, detail: Number = 0, early: bool = False) -> None:
        if when != 0:
            self.emit(Op.STOP + status, subject, when, detail, early=early)

    def jump_unless(self, test: Number) -> int:
        """A jump forward, which `land` completes."""
        self.emit(Op.JUMP, 0, test)
        return len(self.body) - 3

    def land(self, *jumps: int) -> int:
        """A position that jumps may go to."""
        for jump in jumps:
            self.body[jump] = len(self.body)
        self.forget()
        return len(self.body)

    def forget(self) -> None:
        """What the body has worked out so far may be stale from here on, or may have been jumped over."""
        self._late.clear()


def is_late(number: Number) -> bool:
    return isinstance(number, Count) and number.late
