"""The state of the random generator."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hybrid.core.generator import Generator, get_rng_state, initial_seed, manual_seed, set_rng_state

__all__ = ["Generator", "fork_rng", "get_rng_state", "initial_seed", "manual_seed", "seed", "set_rng_state"]


def seed() -> int:
    """Seeds the generator with a new number from the operating system, and returns that."""
    return manual_seed(secrets.randbits(64)).initial_seed()


@contextmanager
def fork_rng(devices: Any = None, enabled: bool = True) -> Iterator[None]:
    """Puts the generator's state back after the block. All devices share the one generator."""
    state = get_rng_state()
    try:
        yield
    finally:
        if enabled:
            set_rng_state(state)
