"""What `hybrid.compile` finds on this machine's CPU."""

from __future__ import annotations

__all__ = ["default_isa", "default_threads", "supported_isas"]


def supported_isas() -> tuple[str, ...]:
    """The values of `isa=` that this CPU can run, best first."""
    from hybrid.runtime.cpu import host

    return tuple(target.isa for target in host.host_targets())


def default_isa() -> str:
    """The `isa` that a program gets by default: the best that this CPU can run."""
    return supported_isas()[0]


def default_threads() -> int:
    """What `set_num_threads` or else `OMP_NUM_THREADS` says, or the cores that affinity and the quota allow."""
    from hybrid.runtime.cpu import host

    return host.default_threads()
