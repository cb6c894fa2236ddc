"""The release, which exported files name too."""

__version__ = "0.1.0"
