"""The `dynamic` argument: the axes whose sizes may change, and how some of those sizes follow from others."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from hybrid.core import dispatch
from hybrid.ir.base.errors import ArgumentError, ShapeError
from hybrid.ir.base.sizes import Atom, Size, as_atom, dim, leaves, of_atom, product, stride_of, substitute
from hybrid.ir.base.types import TensorType, require_at_least, require_equal
from hybrid.ir.graph.nodes import Node
from hybrid.ops.shapes import axis_of

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

# For a PyTorch model the entries may be nests, and may be given by name.
Dynamic: TypeAlias = Sequence[Mapping[int, str] | None] | Sequence[Any] | Mapping[str, Any]

_FORMULA = re.compile(r"\s*\w+(\s*[-+*]\s*\w+)+\s*")


def with_dynamic_axes(types: Sequence[TensorType], dynamic: Dynamic | None) -> list[TensorType]:
    """Each dynamic size is a named dimension, even if its name is a formula such as `2*s`."""
    if dynamic is None:
        return list(types)
    if not isinstance(dynamic, list | tuple) or len(dynamic) != len(types):
        raise ArgumentError(
            f"dynamic: expected a list of {len(types)} entries, one for each input, "
            f"such as [{{0: 'batch'}}]; got {dynamic!r}"
        )
    declared = []
    for number, ((dtype, shape), axes) in enumerate(zip(types, dynamic, strict=True)):
        if axes is not None and not (
            isinstance(axes, Mapping) and all(isinstance(n, str) and n for n in axes.values())
        ):
            raise ArgumentError(f"dynamic: expected None or a mapping from axes to names, got {axes!r}")
        if any(not isinstance(axis, int) or not -len(shape) <= axis < len(shape) for axis in axes or ()):
            raise ShapeError(f"dynamic: input {number} has shape {list(shape)}, which lacks an axis of {axes}")
        named = {axis_of(axis, len(shape)): dim(name) for axis, name in (axes or {}).items()}
        declared.append(TensorType(dtype, tuple(named.get(axis, size) for axis, size in enumerate(shape))))
    return declared


def stand_ins(parameters: Sequence[Node]) -> list[Tensor]:
    """The inputs as the traced function sees them: a size whose name is a formula has that formula's value."""
    values = _derived([atom for node in parameters for size in node.shape if (atom := as_atom(size))])
    tensors = []
    for node in parameters:
        x, shape = dispatch.from_node(node), tuple(substitute(size, values) for size in node.shape)
        if shape != node.shape:
            x = dispatch.unlinked(dispatch.apply("slice", x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape))
        tensors.append(x)
    return tensors


def _derived(given: Sequence[Atom]) -> dict[Atom, Size]:
    """The value of each formula, which each call checks. A name that no input has by itself is solved for."""
    formulas = {atom: formula for atom in given if (formula := formula_in(atom.args[0])) is not None}
    known: dict[Atom, Size] = {atom: of_atom(atom) for atom in given if atom not in formulas}
    values = {}
    for atom, formula in formulas.items():
        size, unknown = of_atom(atom), sorted(leaves(formula).difference(known))
        message = f"an input's size does not fit the formula {atom.args[0]!r}".__str__
        if len(unknown) == 1 and isinstance(slope := stride_of(formula, unknown[0]), int) and slope > 0:
            known[unknown[0]] = (size - substitute(formula, {**known, unknown[0]: 0})) // slope
            require_at_least(known[unknown[0]], 0, message)
        elif unknown:  # a name such as "seq-len"
            continue
        values[atom] = substitute(formula, known)
        require_equal(size, values[atom], message)
    return values


def formula_in(name: str) -> Size | None:
    """What a name such as `2*s + 1` spells: sums and products of integers and other names."""
    if not _FORMULA.fullmatch(name):
        return None
    total: Size = 0
    for sign, term in re.findall(r"([-+]?)([^-+]+)", "".join(name.split())):
        value = product(int(factor) if factor.isdecimal() else dim(factor) for factor in term.split("*"))
        total += -value if sign == "-" else value
    return total
