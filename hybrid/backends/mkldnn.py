"""Switches for oneDNN, which is absent."""

from hybrid.cuda import is_available

__all__ = ["deterministic", "enabled", "is_available"]

enabled, deterministic = True, False
