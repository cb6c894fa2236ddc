"""Data sets and their loader."""

from hybrid.utils import data

__all__ = ["data"]
