"""A graph's edge: all that calling its program needs of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hybrid.ir.base.dtypes import Array, DType
from hybrid.ir.base.errors import ShapeError
from hybrid.ir.base.sizes import Shape, Sym, as_atom, dim, leaves
from hybrid.ir.base.text import printable
from hybrid.ir.base.types import Condition, check_conditions
from hybrid.ir.graph.interface import Interface

RANDOM_KEY = "<random>"  # the name of the state that random numbers come from


class Port(NamedTuple):
    """An input or output of a graph or program. A size is an int or an expression of named dimensions."""

    name: str
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return printable(f"{self.name}: {self.dtype}{list(self.shape)}")


class Outline(NamedTuple):
    """The ports that a caller sees, and the initial values of the state that the program keeps for itself."""

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    interface: Interface
    initial: Mapping[str, Array]


def input_shape(name: str, shape: Shape) -> Shape:
    """An input's size is a number or a name, so one that is worked out, as after pooling, gets a name of its own."""
    return tuple(
        size if isinstance(size, int) or ((atom := as_atom(size)) and atom.kind == "dim") else dim(f"{name}_{axis}")
        for axis, size in enumerate(shape)
    )


def map_sizes(value: Any, change: Callable[[Sym], Any]) -> Any:
    """An attribute with `change` applied to each symbolic size in it."""
    if isinstance(value, Sym):
        return change(value)
    return tuple(map_sizes(item, change) for item in value) if isinstance(value, tuple) else value


def dims_in(value: Any) -> frozenset[str]:
    """The names of the dimensions in a size, or in tuples that hold sizes."""
    sizes: list[Sym] = []
    map_sizes(value, sizes.append)
    return frozenset(atom.args[0] for size in sizes for atom in leaves(size))


def bind_dims(ports: Sequence[Port], conditions: Mapping[Condition, str], shapes: Sequence[Any]) -> dict[str, int]:
    """The value of each named dimension in a call, after checking what the call's shapes alone decide."""
    dims: dict[str, int] = {}
    for port, shape in zip(ports, shapes, strict=True):
        problem = f"input {port.name!r}: expected shape {list(port.shape)}, got {list(shape)}"
        if len(shape) != len(port.shape):
            raise ShapeError(problem)
        for declared, given in zip(port.shape, shape, strict=True):
            atom = as_atom(declared)
            expected = dims.setdefault(atom.args[0], given) if atom else declared
            if given != expected:
                raise ShapeError(problem + (f", where {declared} is already {expected}" if atom else ""))
    check_conditions({each: text for each, text in conditions.items() if dims_in(each.size) <= dims.keys()}, dims)
    return dims
