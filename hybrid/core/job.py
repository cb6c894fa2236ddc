"""This process's place among those that train together."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.ir.base.errors import ArgumentError


class Place(NamedTuple):
    rank: int
    size: int


place: Place | None = None  # from `init_process_group` to `destroy_process_group`


def joined() -> Place:
    if place is None:
        raise ArgumentError("there is no process group; call hybrid.distributed.init_process_group first")
    return place
