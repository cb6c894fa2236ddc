"""Tensor types, and the conditions on sizes that a type rule leaves for each call to check."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

from hybrid.ir.base.dtypes import Array, DType, as_dtype, bool_
from hybrid.ir.base.errors import ShapeError
from hybrid.ir.base.sizes import OWN_DIM_PREFIX, Shape, Size, evaluate, identity, nonnegative, product


class TensorType(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def numel(self) -> Size:
        return product(self.shape)

    @property
    def nbytes(self) -> Size:
        return self.numel * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Several(TensorType):
    """The type of a node that has any number of results, which `result` nodes pick out. It has no elements itself."""

    parts: tuple[TensorType, ...]

    def __new__(cls, parts: Iterable[TensorType]) -> Several:
        several = super().__new__(cls, bool_, ())
        several.parts = tuple(parts)
        return several

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.parts,)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Several) and self.parts == other.parts

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.parts)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self.parts))})"


def type_of(array: Array) -> TensorType:
    return TensorType(as_dtype(array.dtype), array.shape)


class Condition(NamedTuple):
    """`size == 0` or `size >= 0`."""

    size: Size
    relation: Literal["==", ">="]

    def holds(self, dims: Mapping[str, int]) -> bool:
        value = evaluate(self.size, dims)
        return value == 0 if self.relation == "==" else value >= 0


def check_conditions(conditions: Mapping[Condition, str], dims: Mapping[str, int]) -> None:
    """Raises `ShapeError`, with its message, for the first condition that these dimensions fail."""
    for condition, message in conditions.items():
        if not condition.holds(dims):
            raise condition_error(message, dims)


def condition_error(message: str, dims: Mapping[str, int]) -> ShapeError:
    """Of the dimensions that hybrid named itself, it lists those that the message has."""
    shown = {name: size for name, size in dims.items() if not name.startswith(OWN_DIM_PREFIX) or name in message}
    values = ", ".join(f"{name}={size}" for name, size in shown.items())
    return ShapeError(f"{message}, with {values}" if values else message)


# Where unproved conditions go, each with its error message: the graph that is being built.
condition_sink: ContextVar[Callable[[Condition, str], None]] = ContextVar("condition_sink")


def require(condition: Condition, message: Callable[[], str]) -> None:
    """Raises now if the condition is false, and at each call if that depends on named dimensions."""
    size = condition.size
    if size == 0 or (condition.relation == ">=" and nonnegative(size)):
        return
    if isinstance(size, int) or nonnegative(-size - 1) or nonnegative(size - 1):
        raise ShapeError(message())
    condition_sink.get()(condition, message())


def require_equal(a: Size, b: Size, message: Callable[[], str]) -> Size:
    """The common value of two sizes, in its simpler spelling."""
    if a == b:
        return a
    require(Condition(a - b, "=="), message)
    return min(a, b, key=lambda size: (not isinstance(size, int), len(identity(size))))


def require_at_least(a: Size, b: Size, message: Callable[[], str]) -> None:
    require(Condition(a - b, ">="), message)


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    """NumPy's rule. Only a literal 1 stretches: a named dimension is never assumed to be 1."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape and shape != result:
            rank = max(len(shape), len(result))
            pairs = zip(with_rank(result, rank), with_rank(shape, rank), strict=True)
            result = tuple(
                b if a == 1 else a if b == 1 else require_equal(a, b, lambda: f"cannot broadcast {listed(shapes)}")
                for a, b in pairs
            )
    return result


def with_rank(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def listed(shapes: Sequence[Shape]) -> str:
    return "shapes " + " and ".join(str(list(shape)) for shape in shapes)


def replaced(shape: Shape, axis: int, *sizes: Size) -> Shape:
    """`shape` with one axis swapped for any number of others."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def inverse_order(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
