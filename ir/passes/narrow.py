"""Keeps narrow weights narrow: the kernels that read them also decode them.

Until this pass, a dequantised weight is one constant with a recipe, so other rules treat it like any weight. Here the
recipe becomes operations again, on constants of the stored types.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from functools import cache

import numpy as np

from hybrid.ir.base.dtypes import Array, DType, int8, int32, uint8
from hybrid.ir.base.encodings import Bits
from hybrid.ir.base.sizes import Shape, ceildiv
from hybrid.ir.base.types import TensorType, replaced, with_rank
from hybrid.ir.graph.builder import constant, emit, rewrite
from hybrid.ir.graph.nodes import Graph, Node, ancestors
from hybrid.ir.graph.weights import SMALL, Derived, Weight, derived
from hybrid.ir.kernel.anchors import is_depthwise
from hybrid.ir.passes.constants import recipe

_ARITHMETIC = frozenset({"cast", "bitcast", "neg", "add", "sub", "mul", "div", "and", "or", "xor", "shl", "shr"})
_SELECTIONS = frozenset({"reshape", "permute", "slice"})
_DECODING = _ARITHMETIC | _SELECTIONS | {"broadcast"}
_SPELLINGS = _DECODING | {"eq", "where"}


def decode_in_kernels(
    graph: Graph, word: DType = uint8, expands: Callable[[Node], bool] = lambda layer: False
) -> Graph:
    """Codes share a `word`, the smallest that the device loads.

    The weights of the layers that `expands` accepts are decoded once, when compiling.
    """
    if not any(node.op == "constant" and _holds_narrow(node.weight) for node in graph.all_nodes()):
        return graph
    return rewrite(graph, [_Decoder(word, expands)])


def _holds_narrow(weight: Weight) -> bool:
    return weight.is_narrow or (weight.size > SMALL and weight.dtype.itemsize < 4)


def decoders(nodes: Iterable[Node]) -> set[Node]:
    """The nodes that only decode weights. They cost little, and storing them would undo the encoding."""
    found: set[Node] = set()
    packed: set[Node] = set()
    for node in nodes:
        if node.op == "unpack" or (node.op in (*_SELECTIONS, "take") and node.inputs[0] in packed):
            packed.add(node)
        if node.op == "iota" or (node.op in _SPELLINGS and all(x in found or x.op == "constant" for x in node.inputs)):
            found.add(node)
    return packed | {node for node in found if isinstance(node.type.numel, int)}


class _Recipes:
    """The recipes of nodes that follow from constants, those included that are too large to be folded."""

    def __init__(self) -> None:
        self._found: dict[Node, Weight | None] = {}

    def of(self, node: Node) -> Weight | None:
        found = self._found
        for each in ancestors([node], stop=found.__contains__):
            if each.op == "constant":
                found[each] = each.weight
            elif each not in found:
                operands = [weight for x in each.inputs if (weight := found[x])]
                found[each] = recipe(each, operands) if operands and len(operands) == len(each.inputs) else None
        return found[node]


def normalised(weight: Weight, again: Callable[[Weight], Weight] | None = None) -> Weight:
    """An equal recipe that selects and joins elements before it computes with them, as far as it can."""
    if not isinstance(weight, Derived):
        return weight
    operands = list(map(again or normalised, weight.operands))
    if weight.op == "concat":
        return _concatenated(weight, operands)
    return _selected(weight, operands[0]) if weight.op in _SELECTIONS else _with_operands(weight, operands)


def _concatenated(whole: Derived, parts: list[Weight]) -> Weight:
    """Parts that are all computed alike, as that arithmetic on their concatenated operands."""
    alike = [x for x in parts if isinstance(x, Derived) and x.op in _ARITHMETIC and x.is_narrow]
    axis, rank = whole.attrs["axis"], len(whole.shape)

    def across(operand: Weight) -> Shape:
        return replaced(with_rank(operand.shape, rank), axis, 1)

    def stretched(operand: Weight, part: Weight) -> Weight:
        shape = replaced(across(operand), axis, part.shape[axis])
        return operand if operand.shape == shape else derived("broadcast", operand, shape=shape)

    if alike != parts or len({(x.op, *((each.dtype, across(each)) for each in x.operands)) for x in alike}) != 1:
        return _with_operands(whole, parts)
    columns = [[stretched(x.operands[n], x) for x in alike] for n in range(len(alike[0].operands))]
    operands = [_concatenated(derived("concat", *each, axis=axis), each) for each in columns]
    return Derived(alike[0].op, operands, alike[0].attrs, whole.type)


def _with_operands(weight: Derived, operands: list[Weight]) -> Derived:
    return weight if tuple(operands) == weight.operands else Derived(weight.op, operands, weight.attrs, weight.type)


def _selected(view: Derived, source: Weight) -> Weight:
    """The view of `source`, taken of the operands of its arithmetic instead."""
    if isinstance(source, Derived) and source.op == "take":
        table, index = source.operands
        return Derived(
            "take", [table, _selected(derived(view.op, index, **view.attrs), index)], source.attrs, view.type
        )
    if not isinstance(source, Derived) or source.op not in _ARITHMETIC:
        return _with_operands(view, [source])
    if view.op == "reshape" and any(each.size not in (1, source.size) for each in source.operands):
        return _with_operands(view, [source])

    def of_operand(operand: Weight) -> Weight:
        shape, attrs = with_rank(operand.shape, len(source.shape)), dict(view.attrs)
        if operand.size == 1:
            return derived("reshape", operand, shape=())
        if view.op == "slice":  # an axis that is broadcast stays as it is
            for name, neutral in (("starts", 0), ("steps", 1), ("shape", 1)):
                attrs[name] = tuple(neutral if n == 1 else own for n, own in zip(shape, attrs[name], strict=True))
        if shape != operand.shape:
            operand = _selected(derived("reshape", operand, shape=shape), operand)
        return _selected(derived(view.op, operand, **attrs), operand)

    return Derived(source.op, list(map(of_operand, source.operands)), source.attrs, view.type)


class _Decoder:
    """A rule. It gives equal weights the same constants, so that a shared weight is packed once."""

    def __init__(self, word: DType, expands: Callable[[Node], bool]) -> None:
        self._word, self._expands, self._recipes = word, expands, _Recipes()
        self._normalised: Callable[[Weight], Weight] = cache(lambda weight: normalised(weight, self._normalised))
        self._joined = cache(_joined)
        self._busy = False

    def __call__(self, node: Node) -> Node | None:
        if self._busy or not (positions := self._decoded_operands(node)) or self._recipes.of(node):
            return None
        self._busy = True
        operands = list(node.inputs)
        for position in positions:
            if (weight := self._recipes.of(operands[position])) and (weight.is_narrow or _bits(weight)):
                operands[position] = self._spelled(self._normalised(weight), len(weight.shape) - 1)
        decoded = None if tuple(operands) == node.inputs else emit(node.op, *operands, **node.attrs)
        self._busy = False
        return decoded

    def _decoded_operands(self, node: Node) -> Iterable[int]:
        if node.op in ("matmul", "conv"):
            return () if "dtype" in node.attrs or is_depthwise(node) or self._expands(node) else (1,)
        return (0,) if node.op in ("take", "slice") else range(len(node.inputs) * (node.kind == "pointwise"))

    def _spelled(self, weight: Weight, along: int | None) -> Node:
        """Kernels read vectors `along` one axis, so no word may hold neighbours on it. None leaves codes apart."""
        if codes := self._codes(weight, along, weight.type.dtype):
            return codes
        if isinstance(weight, Derived) and weight.op == "take" and weight.is_narrow:
            table, index = weight.operands
            if isinstance(index, Derived) and (codes := self._codes(index.operands[0], along, int32)):
                return _looked_up(table.read(), codes)
        if not (isinstance(weight, Derived) and weight.op in _DECODING and weight.is_narrow):
            return constant(weight)
        if weight.op == "cast" and (codes := self._codes(weight.operands[0], along, weight.type.dtype)):
            return codes
        operands = (self._spelled(each, _axis_in(weight, each, along)) for each in weight.operands)
        return emit(weight.op, *operands, **weight.attrs)

    def _codes(self, weight: Weight, along: int | None, dtype: DType) -> Node | None:
        """Integers of fewer bits than a word as `dtype`, shifted out of their words."""
        shape, bits = weight.shape, _bits(weight)
        others = [axis for axis, length in enumerate(shape) if length > 1 and axis != along]
        if not bits or bits >= 8 * self._word.itemsize or along is None or weight.size <= SMALL or not others:
            return None
        axis, per_word = others[-1], 8 * self._word.itemsize // bits
        content = self._joined(weight, Bits(bits), axis, self._word)
        count, ones = content.shape[axis], (1,) * (len(shape) - 1 - axis)
        words = emit("cast", emit("reshape", constant(content), shape=replaced(shape, axis, count, 1)), dtype=int32)
        place = emit("reshape", emit("iota", length=per_word), shape=(per_word, *ones))
        shift = emit("mul", emit("cast", place, dtype=int32), bits)
        if weight.type.dtype is uint8:
            codes = emit("and", emit("shr", words, shift), (1 << bits) - 1)
        else:
            codes = emit("shr", emit("shl", words, emit("sub", 32 - bits, shift)), 32 - bits)
        codes = emit("reshape", codes, shape=replaced(shape, axis, count * per_word))
        if codes.shape != shape:
            codes = emit("slice", codes, starts=(0,) * len(shape), steps=(1,) * len(shape), shape=shape)
        return codes if dtype is int32 else emit("cast", codes, dtype=dtype)


def _looked_up(table: Array, codes: Node) -> Node:
    """Each bit of a code halves the table. Selections stay in registers, and a gather would not."""
    if len(table) == 1:
        return constant(np.array(table[0]))
    half = len(table) // 2
    in_first_half = emit("eq", emit("and", codes, half), 0)
    return emit("where", in_first_half, _looked_up(table[:half], codes), _looked_up(table[half:], codes))


def _bits(weight: Weight) -> int | None:
    """Of each element, if they are stored codes."""
    if not isinstance(weight, Derived):
        return weight.encoding.bits if weight.encoding else 8 if weight.type.dtype in (int8, uint8) else None
    found = set(map(_bits, weight.operands)) if weight.op in (*_SELECTIONS, "concat") else set()
    return found.pop() if len(found) == 1 else None


def _joined(weight: Weight, encoding: Bits, axis: int, word: DType) -> Weight:
    shape = replaced(weight.shape, axis, ceildiv(weight.shape[axis], encoding.per_byte * word.itemsize))
    return Derived("join", [weight], {"encoding": encoding, "axis": axis}, TensorType(word, shape))


def _axis_in(weight: Derived, operand: Weight, axis: int | None) -> int | None:
    """The operand's axis that a step along the weight's `axis` moves on. None for scales and zero points."""
    if axis is None or 4 * operand.size <= weight.size:
        return None
    if weight.op == "permute":
        return int(weight.attrs["order"][axis])
    if weight.op == "reshape":
        stride = math.prod(weight.shape[axis + 1 :])
        return next((n for n in range(len(operand.shape)) if math.prod(operand.shape[n + 1 :]) <= stride), None)
    return axis - len(weight.shape) + len(operand.shape)
