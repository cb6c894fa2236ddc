"""One traced call of a pure function, which finds the NumPy calls that eager mode makes for such arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from hybrid.core import dispatch, layout, tape
from hybrid.core.capture import Trace
from hybrid.core.storage import Order
from hybrid.core.tensor_base import listed
from hybrid.ir.base.errors import TraceError
from hybrid.ir.base.sizes import Shape
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Node, Origin
from hybrid.ir.ops.primitives import OPERATIONS

if TYPE_CHECKING:
    from hybrid.tensors import Tensor


class Slot(NamedTuple):
    """A tensor among a function's arguments. It has `strides` unless it is plainly row-major."""

    type: TensorType
    requires_grad: bool
    strides: Shape | None
    is_turned: bool
    is_transposed: bool


def require(condition: object) -> None:
    """Gives up on a rehearsal. The function then runs operation by operation, as it did."""
    if not condition:
        raise TraceError("this call cannot be replayed")


def root_of(node: Node, through: Sequence[str] = ("reshape", "permute", "broadcast", "slice", "window")) -> Node:
    """The node whose memory this one may share."""
    while node.op in through:
        node = node.inputs[0]
    return node


class Rehearsal(Trace):
    """`uses` has a leaf and an operand's number for each time that the tape reads an operand, last use first.

    Gradients then reach an operand one by one, and add up in the order in which the plain tape adds them.
    """

    stands_for_eager = True

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str]) -> None:
        super().__init__()
        self.origin = Origin()
        self.uses: list[tuple[tape.Record, int]] = []
        self.steps: list[tape.Record] = []  # of the tape, newest first
        self.saved: list[tuple[str, tape.Saved]] = []
        with self.active():
            self.operands = [self._stand_in(each) for each in arguments if isinstance(each, Slot)]
            self.returned = called(function, arguments, names, self.operands)
            self.results = listed(self.returned)
            require(self.results and all(map(dispatch.is_tensor, self.results)))
            storages = [each._storage for each in (*self.operands, *self.results)]
            require(len(set(storages)) == len(storages) and not any(each._storage.version for each in self.operands))
            self.record, *others = map(dispatch.record_of, self.results)
            require(not any(others))
            self._read_tape()

    def emit(self, op: str, operands: tuple[Node, ...], attrs: Mapping[str, Any]) -> Node:
        require(OPERATIONS[op].kind != "control")
        moves_nothing = op == "reshape" or (op == "slice" and set(attrs["steps"]) == {1})
        return (
            operands[0] if moves_nothing and attrs["shape"] == operands[0].shape else super().emit(op, operands, attrs)
        )

    def root(self, tensor: Tensor) -> tuple[Node, None]:
        require(self.made(tensor._storage))  # any other tensor may change between calls
        return tensor._storage.data, None

    def new_input(self, type: TensorType) -> Tensor:
        return dispatch.from_node(self.builder.parameter(f"x{len(self.builder.parameters)}", type))

    def _stand_in(self, slot: Slot) -> Tensor:
        x = self.new_input(slot.type)
        if slot.strides is not None:
            x = dispatch.from_node(dispatch.value_of(x.mT)).mT if slot.is_transposed else x.view(slot.type.shape)
            layout.pinned(x, slot.strides)._step.turned = slot.is_turned  # type: ignore[union-attr]
        return x.requires_grad_(slot.requires_grad)

    def _read_tape(self) -> None:
        numbers = {each._record: number for number, each in enumerate(self.operands) if each._record}
        pending = {self.record} if self.record else set()
        while pending:
            pending.remove(entry := max(pending, key=lambda each: each.time))
            require(isinstance(entry, tape.OperationRecord))
            self.steps.append(entry)
            self.saved += [(entry.name, each) for each in entry.saved.values()]  # type: ignore[attr-defined]
            parents = entry.parents = list(entry.parents)
            for position, parent in enumerate(parents):
                if parent in numbers:
                    require(entry.name != "slice")  # its gradient is a patch, which joins others in another order
                    parents[position] = leaf = tape.Leaf(self.operands[numbers[parent]])
                    self.uses.append((leaf, numbers[parent]))
                    leaf.time = -len(self.uses)  # the backward pass counts on parents being older
                elif parent:
                    pending.add(parent)

    def order_of(self, result: Tensor) -> Order:
        if result._step is None:
            return result._storage.order
        order = layout.preserved(result)
        require(result._type.numel == result._storage.type.numel and layout.has_strides_of(result, order))
        return order


def called(
    function: Callable[..., Any], arguments: Sequence[Any], names: Sequence[str], operands: Sequence[Tensor]
) -> Any:
    """Calls the function with the operands in the slots. The last arguments go by `names`."""
    given = iter(operands)
    filled = [next(given) if isinstance(each, Slot) else each for each in arguments]
    count = len(filled) - len(names)
    return function(*filled[:count], **dict(zip(names, filled[count:], strict=True)))
