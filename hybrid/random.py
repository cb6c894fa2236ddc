"""The state of the random generator."""

from hybrid.core.generator import Generator, get_rng_state, initial_seed, manual_seed, set_rng_state

__all__ = ["Generator", "get_rng_state", "initial_seed", "manual_seed", "set_rng_state"]
