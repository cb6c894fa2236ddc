"""Operations that hold regions, define dimensions or call Python, and their type rules.

A region is a graph of its own, which gets all its tensors as parameters, and sees the dimensions around it.
These operations have several results. `dims` names the dimensions that they define for the nodes after them.

`if(test, *operands)` runs `then` or `otherwise`. The operands are those of the one, and then those of the other.
Its results have `shapes`, in which `dims` stand for the sizes that the branches disagree on.

`while(*operands)` runs `body`, with the dimension `counter` at 0, 1 and so on, at most `count` times. The first
`carried` results of a turn replace the first operands, and `dims` stand for their sizes that change. The other results
are rows, which are stacked. With `turns`, a name for how many there were, the loop also ends once the first carried
value is false.

`size_of(scalar)` gives nothing, and defines its one dimension. `host(x)` gives what `function` makes of an array.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid.ir.base.dtypes import bool_, int64
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.sizes import Atom, Shape, Size, as_atom, dim, leaves, nonnegative, of_atom, substitute, var
from hybrid.ir.base.types import Condition, Several, TensorType, require_at_least
from hybrid.ir.ops.type_rules import MAX_RANK

if TYPE_CHECKING:
    from hybrid.ir.graph.nodes import Graph, Node

SIZE_LIMIT = (1 << 31) - 1  # a size from data is below this, so that a GPU can hold it too


class Binding(NamedTuple):
    """How values pass into or out of a region: once the conditions hold, the dimensions take these sizes."""

    conditions: dict[Condition, str]
    sizes: dict[str, Size]


def binding(declared: Sequence[TensorType], given: Sequence[TensorType], dims: Collection[str] = ()) -> Binding:
    """Raises if the types can never fit."""
    problem = f"expected {Several(declared)}, got {Several(given)}"
    if [each.dtype for each in declared] != [each.dtype for each in given]:
        raise DTypeError(problem)
    if [len(each.shape) for each in declared] != [len(each.shape) for each in given]:
        raise ShapeError(problem)
    pairs = [pair for a, b in zip(declared, given, strict=True) for pair in zip(a.shape, b.shape, strict=True)]
    values: dict[Atom, Size] = {}
    for name, size in pairs:
        if (atom := as_atom(name)) and atom.kind == "dim" and atom.args[0] in dims:
            values.setdefault(atom, size)
    differences = [difference for name, size in pairs if (difference := substitute(name, values) - size) != 0]
    if len(values) != len(dims) or any(isinstance(each, int) for each in differences):
        raise ShapeError(problem)
    conditions = {Condition(each, "=="): problem for each in differences}
    return Binding(conditions, {atom.args[0]: size for atom, size in values.items()})


def holds_in_all_turns(condition: Condition, counter: str, count: Size | None) -> bool:
    """As does that the counter lies inside a sequence that has `count` entries."""
    if count is None or condition.relation != ">=":
        return False
    return nonnegative(substitute(condition.size, dict.fromkeys(leaves(dim(counter)), of_atom(var("turn", count)))))


def types_of(nodes: Sequence[Node]) -> list[TensorType]:
    return [node.type for node in nodes]


def _expect_scalar(given: Sequence[TensorType], dtype: Any, what: str) -> None:
    if list(given) != [TensorType(dtype, ())]:
        raise DTypeError(f"expected one {dtype} as {what}, got {Several(given)}")


def _results(types: Sequence[TensorType]) -> Several:
    for each in types:
        if len(each.shape) > MAX_RANK:
            raise ShapeError(f"a tensor has at most {MAX_RANK} axes, got {len(each.shape)}")
        for size in each.shape:
            require_at_least(size, 0, f"sizes cannot be negative, got {list(each.shape)}".__str__)
    return Several(types)


def if_(
    *operands: TensorType, then: Graph, otherwise: Graph, shapes: tuple[Shape, ...], dims: tuple[str, ...]
) -> Several:
    _expect_scalar(operands[:1], bool_, "the test")
    binding(types_of((*then.parameters, *otherwise.parameters)), operands[1:])
    results = [TensorType(node.dtype, shape) for node, shape in zip(then.results, shapes, strict=True)]
    for branch in (then, otherwise):
        binding(results, types_of(branch.results), dims)
    return _results(results)


def while_(
    *operands: TensorType,
    body: Graph,
    carried: int,
    count: Size | None,
    counter: str,
    turns: str | None,
    dims: tuple[str, ...],
) -> Several:
    parameters, results = types_of(body.parameters), types_of(body.results)
    if carried > len(operands) or (count is None and turns is None):
        raise ArgumentError("a loop needs a count or a test, and a first value for all that it carries")
    if turns:
        _expect_scalar(operands[:carried][:1], bool_, "the test")
    binding(parameters[carried:], operands[carried:])
    for values in (operands, results):
        binding(parameters[:carried], values[:carried], dims)
    changing = {counter, *dims, *body.defined}
    for each in (*parameters[carried:], *results[carried:]):
        if any(atom.args[0] in changing for size in each.shape for atom in leaves(size)):
            raise ShapeError(f"what a loop stacks must have one shape in all turns, got {each}")
    length = dim(turns) if turns else count or 0
    return _results([*parameters[:carried], *(TensorType(x.dtype, (length, *x.shape)) for x in results[carried:])])


def size_of(scalar: TensorType, dims: tuple[str]) -> Several:
    _expect_scalar([scalar] * len(dims), int64, "a size")
    return Several(())


def host(x: TensorType, function: Any) -> Several:
    return Several([x])


def result(several: TensorType, index: int) -> TensorType:
    if not isinstance(several, Several) or not 0 <= index < len(several.parts):
        raise ArgumentError(f"{several} has no result {index}")
    return several.parts[index]
