"""Checkpoints, and what they may refer to."""

from hybrid.training.checkpoints import load, save
from hybrid.training.classes import add_safe_globals, clear_safe_globals, get_safe_globals, safe_globals

__all__ = ["add_safe_globals", "clear_safe_globals", "get_safe_globals", "load", "safe_globals", "save"]
