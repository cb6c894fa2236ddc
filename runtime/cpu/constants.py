"""A plan's constants, laid out as its kernels read them."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from hybrid.codegen.cpu.schedules.schedule import Schedule
from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.handover import Handover
from hybrid.ir.graph.weights import Weight
from hybrid.ir.plan.steps import Step
from hybrid.runtime.cpu.memory import aligned, aligned_empty

_IN_PLACE_BYTES = 1 << 20


class Constants(NamedTuple):
    """`addresses` is by step and slot, and points into `blocks`."""

    blocks: list[Array]
    addresses: dict[tuple[Step, int], int]


def pack_constants(schedules: Mapping[Step, Schedule]) -> Constants:
    """One block, in the order of use, so that reading ahead runs on into the next layer's weights.

    A large table that needs no rearranging, such as an embedding, stays where it is. Weights are read one at a time,
    and each hands its memory back once it is packed.
    """
    starts: dict[tuple[Weight, object], int] = {}
    places: dict[tuple[Step, int], int] = {}
    in_place: dict[tuple[Step, int], int] = {}
    tables: dict[Weight, Array] = {}
    parts, size = [], 0
    for step, schedule in schedules.items():
        for slot, node in enumerate(step.buffers):
            if node.op == "constant":
                key = weight, layout = node.weight, schedule.layout(slot)
                if layout is None and weight.nbytes >= _IN_PLACE_BYTES:
                    if weight not in tables:
                        tables[weight] = np.asarray(weight.read(), order="C")
                    in_place[step, slot] = tables[weight].__array_interface__["data"][0]
                    continue
                if key not in starts:
                    end = size + schedule.arranged_length(slot, weight) * weight.dtype.itemsize
                    parts.append((schedule, slot, weight, slice(size, end)))
                    starts[key], size = size, aligned(end)
                places[step, slot] = starts[key]
    block, handover = aligned_empty((size,), np.dtype(np.uint8)), Handover()
    for weight, table in tables.items():
        handover.offer(weight, table.view)
    for schedule, slot, weight, span in parts:
        arranged = block[span].view(weight.dtype)
        schedule.arrange(slot, weight.read(), arranged)
        if weight not in tables:
            handover.offer(weight, partial(_restored, schedule, slot, arranged, weight.shape))
    base = block.__array_interface__["data"][0]
    return Constants([block, *tables.values()], in_place | {at: base + start for at, start in places.items()})


def _restored(schedule: Schedule, slot: int, arranged: Array, shape: tuple[int, ...]) -> Array:
    return schedule.restored(slot, arranged).reshape(shape)
