"""A translated plan as its caller sees it: the image, the context that is made from it, and the driver's answers."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple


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
