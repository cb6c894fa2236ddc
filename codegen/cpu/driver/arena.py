"""Where the temporaries lie: their order in memory is chosen once, and their offsets follow from each call's sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from hybrid.codegen.cpu.counts import Number, maximum

Key = TypeVar("Key")


def plan_arena(
    lifetimes: Mapping[Key, tuple[int, int]], typical: Mapping[Key, int], sizes: Mapping[Key, Number]
) -> tuple[dict[Key, Number], Number]:
    """Offsets at which buffers that live at the same time do not overlap, and the arena's size. Sizes are positive.

    Buffers come in the order of their first use, and at its typical size each takes the smallest gap that holds it.
    That says which neighbours it has. At any sizes, a buffer then starts where the last of those below it ends.
    """
    starts: dict[Key, int] = {}
    below: dict[Key, list[Key]] = {}
    living: list[Key] = []  # in address order
    for key, (first, _) in lifetimes.items():
        living = [each for each in living if lifetimes[each][1] >= first]
        ends = [0, *(starts[each] + typical[each] for each in living)]
        gaps = ((starts[each] - ends[position], position) for position, each in enumerate(living))
        _, position = min((gap for gap in gaps if gap[0] >= typical[key]), default=(0, len(living)))
        starts[key], below[key] = ends[position], [living[position - 1]] if position else []
        if position < len(living):
            below[living[position]].append(key)
        living.insert(position, key)
    offsets: dict[Key, Number] = {}
    for key in sorted(starts, key=starts.__getitem__):
        offsets[key] = _greatest([offsets[each] + sizes[each] for each in below[key]])
    covered = {each for lower in below.values() for each in lower}
    return offsets, _greatest([offsets[key] + sizes[key] for key in starts if key not in covered])


def _greatest(numbers: list[Number]) -> Number:
    return maximum(*dict.fromkeys(numbers)) if numbers else 0


def share_rooms(lifetimes: Mapping[Key, tuple[int, int]]) -> dict[Key, int]:
    """For buffers whose sizes come from data, the numbers of their rooms. Those that never live together share one."""
    rooms: dict[Key, int] = {}
    busy_until: list[int] = []
    for key, (first, last) in lifetimes.items():
        rooms[key] = room = next((room for room, end in enumerate(busy_until) if end < first), len(busy_until))
        busy_until[room : room + 1] = [last]
    return rooms
