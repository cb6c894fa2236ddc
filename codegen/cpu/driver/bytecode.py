"""The driver's instructions, which are words of int64, and the assembler that writes them."""

from __future__ import annotations

from collections.abc import Iterable
from enum import IntEnum

from hybrid.codegen.cpu.counts import OPERATIONS, Count, Number
from hybrid.codegen.cpu.driver.image import Context, Status

LARGEST = (1 << 63) - 1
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
