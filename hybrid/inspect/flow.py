"""A plan's branches, loops and sizes from data, in words."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hybrid.ir.base.sizes import OWN_DIM_PREFIX, Size, dim
from hybrid.ir.plan.steps import Branch, Entry, Loop, Schedule


class Block(NamedTuple):
    """A loop's body, or one side of a branch."""

    heading: str
    schedule: Schedule
    sizes: tuple[Size, ...]  # that decide whether it runs


def size_text(size: Size) -> str:
    """The planner's own names for tests are no identifiers, and so would show in quotes."""
    return re.sub(rf"'{OWN_DIM_PREFIX}\?(\d+)'", rf"{OWN_DIM_PREFIX}test\1", str(size))


def blocks_of(entry: Entry) -> list[Block]:
    if isinstance(entry, Branch):
        test = size_text(entry.test)
        sides = {f"if {test}": entry.then, f"if not {test}": entry.otherwise}
        return [Block(heading, side, (entry.test,)) for heading, side in sides.items()]
    if not isinstance(entry, Loop):
        return []
    heading = f"for {dim(entry.counter)}"
    if entry.count is not None:
        heading += f" < {size_text(entry.count)}"
    if entry.going != 1:
        heading += f" while {size_text(entry.going)}"
    return [Block(heading, entry.body, (entry.count or 0, entry.going))]


def surroundings(schedule: Schedule, around: tuple[str, ...] = ()) -> Iterator[tuple[Entry, tuple[str, ...]]]:
    """Every entry, with the headings of the blocks that it is in, from the outermost."""
    for entry in schedule:
        yield entry, around
        for block in blocks_of(entry):
            yield from surroundings(block.schedule, (*around, block.heading))


def assignment_text(values: Mapping[str, Size]) -> str:
    return f"{', '.join(size_text(dim(name)) for name in values)} = {', '.join(map(size_text, values.values()))}"
