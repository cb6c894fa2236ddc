"""Switches for cuDNN, which is absent."""

from hybrid.cuda import is_available

__all__ = ["allow_tf32", "benchmark", "deterministic", "enabled", "is_available", "version"]

allow_tf32 = enabled = True
benchmark = deterministic = False


def version() -> None:
    """None, as there is no cuDNN."""
