"""What generation needs of a device: a step over several sequences, and a cache for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from hybrid.ir.base.dtypes import Array

MAX_STEP_TOKENS = 512  # of all sequences together


class Cache(Protocol):
    """The keys and values of one sequence's first `length` positions."""

    length: int
    is_long: bool  # it takes the long rotary frequencies; the caller may change that while it is empty

    def truncate(self, length: int) -> None:
        """Forgets the later positions, and frees their memory."""

    def fork(self, length: int) -> Cache:
        """An independent cache that starts with this one's first positions."""


class Feed(NamedTuple):
    """One sequence's part of a step."""

    cache: Cache
    ids: Sequence[int]  # at least one; the caller has checked them, and that they fit the context
    logits: int = 1  # how many of the last positions give logits


class Runner(Protocol):
    """A compiled decoder with its weights. One thread at a time may use it and its caches."""

    position_bytes: int  # what a cache takes for each position

    def new_cache(self) -> Cache:
        """An empty one. Any thread may ask for it."""

    def step(self, feeds: Sequence[Feed]) -> Array:
        """Appends to each cache. Gives the logits that the feeds ask for, in order, as float32 [rows, vocabulary]."""
