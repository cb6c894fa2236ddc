"""What is known of a tensor at import: its shape, and its elements if they follow from constants and shapes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from typing import Any, NoReturn, TypeAlias, cast

from hybrid.core import dispatch
from hybrid.core.capture import Trace, active_trace
from hybrid.core.generator import split_key
from hybrid.core.regions import RegionTrace
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import DTypeError, ShapeError, UnsupportedError
from hybrid.ir.base.sizes import Shape, Size
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Node, Origin, ancestors
from hybrid.ir.graph.ports import RANDOM_KEY
from hybrid.ir.graph.state import OLD
from hybrid.onnx import shape_arithmetic
from hybrid.onnx.half_precision import postpone_rounding
from hybrid.onnx.limits import MAX_COMPUTED, MAX_LIST, check_shape
from hybrid.ops.shapes import view
from hybrid.tensors import Tensor

# An operand that must be known at import. Many are attributes in old opsets, and inputs in newer ones.
Fixed: TypeAlias = Tensor | Sequence[Any] | int | float


class NotKnownError(UnsupportedError):
    """An operand that decides a shape depends on the elements of the model's `inputs`."""

    def __init__(self, message: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs = frozenset(inputs)


class Source(IntEnum):
    CONSTANTS = 0
    SIZES = 1
    DATA = 2


def _check_limits(node: Node) -> None:
    check_shape(node.shape, "its result")


class ImportTrace(Trace):
    def __init__(self, reversed_guesses: Collection[Origin] = ()) -> None:
        super().__init__()
        self._reversed_guesses = reversed_guesses
        self.guesses: list[Origin] = []  # the Ifs of which one side was picked without proof
        self.builder.rules = [_check_limits, postpone_rounding]
        self._sources: dict[Node, Source] = {}
        self._formulas: dict[Node, Array | None] = {}
        self._computed = 0
        self.strings: dict[str, int] = {}  # each with the number that stands for it
        self.unrolled = 1  # how many times the loops around the present node repeat it
        self.key: Tensor | None = None  # for the next random draw
        self.seeds: dict[float, None] = {}  # those that random nodes name

    def feed(self, source: Callable[[], Array], type: TensorType, what: str, undo: Callable[[], None]) -> Node:
        """Only a random draw asks for this."""
        if self.key is None:
            self.key = dispatch.from_node(self.builder.parameter(OLD + RANDOM_KEY, type))
        drawn, self.key = split_key(self.key)
        return drawn

    def guess(self, origin: Origin, likely: int) -> int:
        """The side to take of an If whose sides cannot both be imported."""
        self.guesses.append(origin)
        return int(not likely if origin in self._reversed_guesses else bool(likely))

    def check_request(self, attrs: Mapping[str, Any]) -> None:
        check_shape(attrs.get("shape", ()), "its result")  # before a type rule multiplies the sizes out

    def source(self, node: Node) -> Source:
        sources = self._sources
        for each in ancestors([node], stop=sources.__contains__):
            if each not in sources:
                from_data = each.op == "input" or each.kind == "control"
                own = Source.DATA if from_data else Source.SIZES if each.dims else Source.CONSTANTS
                sources[each] = max([own, *(sources[operand] for operand in each.inputs)])
        return sources[node]

    def formula(self, node: Node) -> Array | None:
        """The elements of a small tensor as expressions of named dimensions, where there are such."""
        formulas = self._formulas
        for each in ancestors([node], stop=lambda n: n in formulas or self.source(n) is not Source.SIZES):
            if each not in formulas:
                formulas[each] = None
                with suppress(shape_arithmetic.NoFormula):
                    formulas[each] = self._derived(each)
        return formulas[node]

    def constant(self, node: Node) -> Array:
        return cast("Array", self.constant_value(node))

    def constant_value(self, node: Node) -> Array | None:
        """A few bytes of a model may ask for gigabytes."""
        if self.source(node) is not Source.CONSTANTS:
            return None
        for each in ancestors([node], stop=self._constants.__contains__):
            if each.op not in ("constant", "permute", "slice") and each not in self._constants:
                self._computed += fixed_size(each.type.numel, "a constant's size")
        if self._computed > MAX_COMPUTED:
            raise UnsupportedError(f"the constants behind shapes are past the limit of {MAX_COMPUTED:,} elements")
        return super().constant_value(node)

    def _derived(self, node: Node) -> Array | None:
        count = node.type.numel
        if not isinstance(count, int) or count > MAX_LIST or self.source(node) is Source.DATA:
            return None
        if self.source(node) is Source.CONSTANTS:
            return shape_arithmetic.lifted(self.constant(node))
        operands = [formula for operand in node.inputs if (formula := self._formulas[operand]) is not None]
        return shape_arithmetic.run(node, operands) if len(operands) == len(node.inputs) else None


def import_trace() -> ImportTrace:
    trace = active_trace.get()
    while isinstance(trace, RegionTrace):
        trace = trace.outer
    return cast(ImportTrace, trace)


def shape_of(x: Tensor) -> Shape:
    return x._type.shape


def fixed_size(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise UnsupportedError(f"{what} must be fixed, but is {size}; `sizes` fixes a named dimension")
    return size


def small_constant(x: Tensor) -> Array | None:
    """The elements, if they are constant and few."""
    trace, node, count = import_trace(), dispatch.value_of(x), x._type.numel
    small = isinstance(count, int) and count <= MAX_LIST
    return trace.constant(node) if small and trace.source(node) is Source.CONSTANTS else None


def formula_of(x: Tensor) -> Array | None:
    return import_trace().formula(dispatch.value_of(x))


def resolved(x: Tensor) -> Tensor:
    """The fixed sizes picked out of a partly dynamic shape as a constant, and one dynamic size as one node."""
    trace, count = import_trace(), x._type.numel
    if x.dtype.is_floating_point or not isinstance(count, int) or count > MAX_LIST:
        return x
    node = dispatch.value_of(x)
    if trace.source(node) is not Source.SIZES or (formula := trace.formula(node)) is None:
        return x
    if all(isinstance(size, int) for size in formula.flat):
        return dispatch.from_array(formula.astype(x.dtype.numpy))
    return view(dispatch.scalar_tensor(formula.item(), x.dtype), shape_of(x)) if count == 1 else x


def simplified(size: Size) -> Size:
    """The size in its shortest spelling, for the calls that pass the checks so far."""
    return size if isinstance(size, int) else cast(Trace, active_trace.get()).ranges.simplified(size)


def check_length(x: Tensor) -> None:
    if fixed_size(x._type.numel, "the length of an operand that decides a shape") > MAX_LIST:
        raise UnsupportedError(f"an operand that decides a shape is past the limit of {MAX_LIST} elements")


def refuse_unknown(x: Tensor, what: str = "an axis or a setting") -> NoReturn:
    check_length(x)
    if not (inputs := [node for node in ancestors([dispatch.value_of(x)]) if node.op == "input"]):
        raise UnsupportedError(f"{what} depends on a dynamic size in a way that is not known at import")
    names = sorted(node.attrs["name"] for node in inputs if node in import_trace().builder.parameters)
    if len(names) < len(inputs):
        raise UnsupportedError(f"{what} changes from one iteration of a loop to the next")
    listed = ", ".join(map(repr, names))
    raise NotKnownError(f"{what} depends on the values in {listed}; `values` fixes an input", names)


def sizes_of(operand: Fixed) -> Shape:
    """Integers, each of which may be an expression of named dimensions."""
    if not isinstance(operand, Tensor):
        values = tuple(operand) if isinstance(operand, Sequence) else (operand,)
        if not all(isinstance(value, int) for value in values):
            raise DTypeError(f"expected integers, got {operand!r}")
        return cast(Shape, values)
    if operand.dtype.is_floating_point:
        raise DTypeError(f"expected a tensor of integers, got {operand.dtype}")
    formula = formula_of(operand)
    return refuse_unknown(operand) if formula is None else tuple(map(simplified, formula.ravel()))


def one_size_of(operand: Fixed) -> Size:
    sizes = sizes_of(operand)
    if len(sizes) != 1:
        raise ShapeError(f"expected one integer, got {len(sizes)}")
    return sizes[0]


def integers_of(operand: Fixed) -> tuple[int, ...]:
    return tuple(fixed_size(size, "an axis, a step or a setting") for size in sizes_of(operand))


def integer_of(operand: Fixed) -> int:
    return fixed_size(one_size_of(operand), "an axis, a step or a setting")


def floats_of(operand: Fixed) -> list[float]:
    if not isinstance(operand, Tensor):
        return [float(value) for value in (operand if isinstance(operand, Sequence) else [operand])]
    array = small_constant(operand)
    return refuse_unknown(operand) if array is None else [float(value) for value in array.ravel()]


def float_of(operand: Fixed) -> float:
    values = floats_of(operand)
    if len(values) != 1:
        raise ShapeError(f"expected one number, got {len(values)}")
    return values[0]
