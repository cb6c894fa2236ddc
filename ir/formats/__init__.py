"""A traced graph as JSON and named arrays: the one level that is a stored format."""

from hybrid.ir.formats.reading import read_graph
from hybrid.ir.formats.stripping import stripped
from hybrid.ir.formats.writing import write_graph

__all__ = ["read_graph", "stripped", "write_graph"]
