"""Which rows of a table a sparse gradient would list. The dense one cannot tell: a listed row may be all zeros."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


@dataclass
class _Lookups:
    indices: list[Tensor] = field(default_factory=list)  # of those that `grad` sums over
    hooked: bool = False
    in_backward: bool = False


_watched: dict[int, _Lookups] = {}


def watch(table: Tensor) -> None:
    """Keeps track of the table's sparse lookups for as long as it lives."""
    if id(table) not in _watched:
        _watched[id(table)] = _Lookups()
        weakref.finalize(table, _watched.pop, id(table))


def note(table: Tensor, index: Tensor, rows: Tensor) -> None:
    """The lookup counts once a gradient reaches its `rows`."""
    if (lookups := _watched.get(id(table))) is None or not rows.requires_grad:
        return
    if not lookups.hooked:
        table.register_post_accumulate_grad_hook(lambda _: setattr(lookups, "in_backward", False))
        lookups.hooked = True
    rows.register_hook(partial(_reached, lookups, table, index.flatten().clone()))


def _reached(lookups: _Lookups, table: Tensor, index: Tensor, gradient: Tensor) -> None:
    if not lookups.in_backward and lookups.indices and (table.grad is None or not table.grad.any()):
        lookups.indices.clear()  # their gradient was thrown away
    lookups.in_backward = True
    lookups.indices.append(index)


def take_rows(table: Tensor, gradient: Tensor) -> Tensor:
    """A mask of the rows that have a gradient, or were looked up since the last call. It broadcasts to the table."""
    watch(table)
    used = (gradient != 0).any(tuple(range(1, gradient.ndim)), True) if gradient.ndim > 1 else gradient != 0
    indices = _watched[id(table)].indices
    while indices:
        used[indices.pop()] = True
    return used
