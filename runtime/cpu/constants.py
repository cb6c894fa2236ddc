"""A plan's constants, laid out as its kernels read them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hybrid.codegen.cpu.schedules.schedule import Schedule
from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.nodes import Node
from hybrid.ir.plan.steps import Step
from hybrid.runtime.cpu.memory import aligned, aligned_empty

_IN_PLACE_BYTES = 1 << 20


class Constants(NamedTuple):
    """`addresses` is by step and slot, and points into `blocks`."""

    blocks: list[Array]
    addresses: dict[tuple[Step, int], int]


def pack_constants(schedules: Mapping[Step, Schedule]) -> Constants:
    """One block, in the order of use, so that reading ahead runs on into the next layer's weights.

    A large table that needs no rearranging, such as an embedding, stays where it is.
    """
    starts: dict[tuple[Node, object], int] = {}
    places: dict[tuple[Step, int], int] = {}
    in_place: dict[tuple[Step, int], int] = {}
    tables: dict[Node, Array] = {}
    parts, size = [], 0
    for step, schedule in schedules.items():
        for slot, node in enumerate(step.buffers):
            if node.op == "constant":
                key, value = (node, schedule.layout(slot)), node.attrs["value"]
                if key[1] is None and value.flags.c_contiguous and value.nbytes >= _IN_PLACE_BYTES:
                    in_place[step, slot] = value.__array_interface__["data"][0]
                    tables[node] = value
                    continue
                if key not in starts:
                    end = size + schedule.arranged_length(slot, value) * value.itemsize
                    parts.append((schedule, slot, value, slice(size, end)))
                    starts[key], size = size, aligned(end)
                places[step, slot] = starts[key]
    weights = aligned_empty((size,), np.dtype(np.uint8))
    for schedule, slot, value, span in parts:
        schedule.arrange(slot, value, weights[span].view(value.dtype))
    base = weights.__array_interface__["data"][0]
    return Constants([weights, *tables.values()], in_place | {at: base + start for at, start in places.items()})
