"""A plan's constants, laid out as its kernels read them."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from hybrid.ir.base.dtypes import Array
from hybrid.ir.graph.handover import Handover
from hybrid.ir.graph.weights import Weight
from hybrid.runtime.cpu.memory import aligned, aligned_empty

if TYPE_CHECKING:
    from hybrid.codegen.cpu.schedules.schedule import Arrangement

Wanted: TypeAlias = tuple[Weight, "Arrangement | None"]

_IN_PLACE_BYTES = 1 << 20
_SHARED_BYTES = 32 << 20  # from here two threads pack; more would raise the peak of memory


def pack(wanted: Sequence[Wanted], threads: int) -> tuple[list[Array], list[int]]:
    """The memory that it takes, and the address of each in that. Each weight gives its own bytes up once it is packed.

    One block holds them in the order of use, so that reading ahead runs on into the next layer's weights.
    A large table that needs no rearranging, such as an embedding, stays where it is.
    """
    tables: dict[Weight, Array] = {}
    spans: dict[Wanted, slice] = {}
    size, handover = 0, Handover()
    for weight, arrangement in dict.fromkeys(wanted):
        if arrangement is None and weight.nbytes >= _IN_PLACE_BYTES:
            tables[weight] = np.asarray(weight.read(), order="C")
            handover.offer(weight, tables[weight].view)
        else:
            end = size + length_of((weight, arrangement)) * weight.dtype.itemsize
            spans[weight, arrangement], size = slice(size, end), aligned(end)
    block = aligned_empty((size,), np.dtype(np.uint8))
    arrays: dict[Wanted, Array] = {(weight, None): table for weight, table in tables.items()}
    arrays |= {each: block[span].view(each[0].dtype) for each, span in spans.items()}

    def fill(each: Wanted) -> Wanted:
        pack_into(arrays[each], each)
        return each

    # Most of the time goes on faulting pages in. Python starts no thread once its main one has ended.
    shared = threads > 1 and size > _SHARED_BYTES and threading.main_thread().is_alive()
    with ThreadPoolExecutor(2) as pool:
        for weight, arrangement in (pool.map if shared else map)(fill, spans):
            handover.offer(weight, partial(_unpacked, arrays[weight, arrangement], arrangement, weight.shape))
    for weight, table in tables.items():  # of a weight's copies, this one is the quickest to read
        handover.offer(weight, table.view)
    return [block, *tables.values()], [arrays[each].__array_interface__["data"][0] for each in wanted]


def pack_into(out: Array, wanted: Wanted) -> None:
    """`out` has `length_of(wanted)` elements of the weight's type. Programs and exported libraries share this."""
    weight, arrangement = wanted
    if arrangement:
        arrangement.pack(weight.read(), out)
    else:
        out.reshape(weight.shape)[...] = weight.read()


def length_of(wanted: Wanted) -> int:
    weight, arrangement = wanted
    return arrangement.length if arrangement else weight.size


def _unpacked(packed: Array, arrangement: Arrangement | None, shape: tuple[int, ...]) -> Array:
    return (arrangement.unpack(packed) if arrangement else packed).reshape(shape)
