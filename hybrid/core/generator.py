"""The source of random numbers. A draw is a pure function of the seed and of how many draws came before it."""

from __future__ import annotations

import hashlib
import secrets
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Self

import numpy as np

from hybrid.core import devices, dispatch
from hybrid.core.capture import active_trace, note_effect
from hybrid.core.devices import DeviceLike
from hybrid.ir.base.dtypes import Array, is_integer, uint32
from hybrid.ir.base.errors import ArgumentError
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Node

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

DRAW = "a random draw"
KEY_TYPE = TensorType(uint32, (4,))

_counting = threading.Lock()


class Generator:
    """A stream of draws. Its whole state is the seed and the count of draws."""

    def __init__(self, device: DeviceLike = None) -> None:
        if (trace := active_trace.get()) and not trace.inference:
            note_effect("making a generator")
        self.device = devices.resolve(device)
        self._seed, self._draws = 0, 0

    def manual_seed(self, seed: int) -> Self:
        """Starts the stream of draws that this seed gives, and returns the generator."""
        note_effect("seeding a generator")
        if not is_integer(seed) or not -(1 << 63) <= seed < 1 << 64:
            raise ArgumentError(f"expected an integer seed that fits in 64 bits, got {seed!r}")
        self._seed, self._draws = int(seed) % (1 << 64), 0
        return self

    def initial_seed(self) -> int:
        """The seed that the stream started from."""
        if trace := active_trace.get():
            trace.assume("the seed", lambda: (self._seed, _current.get()))
        return self._seed

    def get_state(self) -> Tensor:
        """The seed and the count of draws, as 16 bytes for `set_state`."""
        note_effect("reading a generator's state")
        return dispatch.from_array(np.array([self._seed, self._draws], "<u8").view(np.uint8))

    def set_state(self, new_state: Tensor) -> Self:
        """Goes on from where `get_state` was called."""
        note_effect("setting a generator's state")
        if not dispatch.is_tensor(new_state) or str(new_state._type) != "uint8[16]":
            raise ArgumentError(f"expected the 16 bytes that get_state gave, got {new_state!r}")
        self._seed, self._draws = np.frombuffer(bytes(new_state.tolist()), "<u8").tolist()
        return self

    def _next_key(self) -> Array:
        """A hash, so that neighbouring seeds and draws have unrelated keys."""
        with _counting:
            state = struct.pack("<QQ", self._seed, self._draws)
            self._draws += 1
        return np.frombuffer(hashlib.blake2b(state, digest_size=16).digest(), "<u4")

    def _take_back(self) -> None:
        with _counting:
            self._draws = max(self._draws - 1, 0)  # it may have been seeded since


_default = Generator()
_default._seed = secrets.randbits(64)
_current: ContextVar[Generator] = ContextVar("generator", default=_default)
_refusal: ContextVar[str] = ContextVar("refusal of draws", default="")


@contextmanager
def drawing_from(generator: Generator) -> Iterator[None]:
    """Replaces the default generator, in this thread alone."""
    token = _current.set(generator)
    try:
        yield
    finally:
        _current.reset(token)


@contextmanager
def refusing_draws(refusal: str) -> Iterator[None]:
    """In the block, a draw raises an error with this message. An empty one allows draws."""
    token = _refusal.set(refusal)
    try:
        yield
    finally:
        _refusal.reset(token)


def manual_seed(seed: int) -> Generator:
    """Seeds the generator that all devices share, so that a run's random numbers repeat.

    >>> _ = hy.manual_seed(7)
    >>> first = hy.rand(3)
    >>> _ = hy.manual_seed(7)
    >>> hy.equal(hy.rand(3), first)
    True
    """
    return _current.get().manual_seed(seed)


def initial_seed() -> int:
    """The seed that the default generator started from."""
    return _current.get().initial_seed()


def get_rng_state() -> Tensor:
    """The default generator's state, as a tensor for `set_rng_state` or a checkpoint."""
    return _current.get().get_state()


def set_rng_state(new_state: Tensor) -> None:
    """Makes the default generator go on from where `get_rng_state` was called."""
    _current.get().set_state(new_state)


def new_key() -> Array:
    """What a program's own stream of draws starts from."""
    return _current.get()._next_key()


def seeded_key(seed: int) -> Array:
    """What `new_key` would give right after `manual_seed(seed)`."""
    return Generator("cpu").manual_seed(seed)._next_key()


def split_key(key: Tensor) -> tuple[Node, Tensor]:
    """A draw's key and the program's next one. The program's is two seeds, each with half of a count of draws."""
    low, high = (dispatch.apply("random_bits", each, count=4, dtype=uint32) for each in (key, key.roll(2)))
    following = key.clone()
    following[1] += 1
    following[3] += (following[1] == 0).to(uint32)
    return dispatch.value_of(low ^ high), following


def next_key(generator: Generator | None) -> Tensor:
    """The key of one draw. A compiled step gets a new one in each run."""
    if generator is not None and not isinstance(generator, Generator):
        raise ArgumentError(f"generator: expected a hybrid.Generator, got {type(generator).__name__}")
    if refusal := _refusal.get():
        raise ArgumentError(refusal)
    return dispatch.fed(
        lambda: (generator or _current.get())._next_key(),
        KEY_TYPE,
        DRAW if generator is None else "a draw from a generator other than the default one",
        lambda: (generator or _current.get())._take_back(),
    )
