"""How the operations of a step become strokes: along the path of an earlier trace, or as a new branch of the sketch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

from hybrid.compiler.steps import loops
from hybrid.compiler.steps.outlines import OFFSET_OPS, Stroke, constant_of
from hybrid.compiler.steps.sketch import Sketchbook
from hybrid.core import dispatch, gpu_tensors
from hybrid.core.capture import Trace
from hybrid.core.layout import CHANNELS_LAST
from hybrid.core.storage import Storage
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.types import TensorType, inverse_order, type_of
from hybrid.ir.graph.builder import infer
from hybrid.ir.graph.interpreter import run_operation
from hybrid.ir.graph.nodes import Node
from hybrid.tensors import Tensor

_LARGEST_CONSTANT = 1 << 14  # in bytes; a larger one is an input from the start
CHANNELS_FIRST = inverse_order(CHANNELS_LAST)


class Feed(NamedTuple):
    """An input that Python works out before each run, and how to take that back."""

    source: Callable[[], Array]
    undo: Callable[[], None]


class Drawing(Trace):
    """The operations that have gathered since the last run."""

    inference = False

    def __init__(self, sketchbook: Sketchbook) -> None:
        super().__init__()
        self._sketchbook = sketchbook

    def _begin(self) -> None:
        self.renew_epoch()
        self._end = self._sketchbook.root()
        self._values: dict[Stroke, Any] = {}
        self._sources: dict[Stroke, Any] = {}
        self._calls: list[Stroke] = []
        self._constants = {}
        self._urgent = False  # the next operation has to run at once

    def flush(self) -> None:
        """Runs the gathered operations."""
        raise NotImplementedError

    def emit(self, op: str, operands: tuple[Node, ...], attrs: Mapping[str, Any]) -> Node:
        if op == "constant":
            return self._constant(attrs["value"])
        if op not in OFFSET_OPS:
            key: object = (op, operands, *attrs.items())
            self._end = stroke = self._end.following.get(key) or self._drawn(key, op, operands, attrs)
            return stroke
        key = (op, operands, attrs["steps"], attrs.get("shape"))
        stroke = self._end.following.get(key) or self._drawn(key, op, operands, attrs)
        if attrs["starts"] != stroke.attrs["starts"]:
            infer(op, [each.type for each in operands], attrs)  # checks the bounds
        self._end, self._values[stroke] = stroke, attrs["starts"]
        return stroke

    def _drawn(self, key: object, op: str, operands: Sequence[Any], attrs: Mapping[str, Any]) -> Stroke:
        types = tuple(each.type for each in operands)
        result_type = loops.inferred(types, **attrs)[0] if op == "call" else infer(op, types, attrs)
        places = {each.on_gpu for each in operands}
        if True in places:
            gpu_tensors.check_company(op, [each.type if each.on_gpu is False else None for each in operands])
        on_gpu = True if True in places else False if False in places else None
        return self._new(key, op, operands, attrs, result_type, on_gpu)

    def _new(
        self, key: object, op: str, operands: Any, attrs: Mapping[str, Any], type: TensorType, on_gpu: bool | None
    ) -> Stroke:
        known = op not in ("input", "host", "call") and all(each.known for each in operands)
        origin = self.place()
        if op == "permute":
            turned = attrs["order"] == CHANNELS_FIRST and not on_gpu
        else:
            turned = not on_gpu and any(each.channels_last and each.shape == type.shape for each in operands)
        stroke = Stroke(
            op, operands, attrs, type, origin, None, self._end.position + 1, on_gpu, known, self._end.checks, turned
        )
        self._end.following[key] = stroke
        self._sketchbook.strokes += 1
        return stroke

    def _special(self, op: str, operands: Any, type: TensorType, on_gpu: bool | None, **attrs: Any) -> Stroke:
        key = (op, operands, type, on_gpu, *attrs.values())
        self._end = self._end.following.get(key) or self._new(key, op, operands, attrs, type, on_gpu)
        return self._end

    def _constant(self, value: Array) -> Stroke:
        if value.nbytes > _LARGEST_CONSTANT:
            return self._input(value, value, type_of(value), None)
        key = (value.dtype, value.shape)
        stroke = self._end.following.get(key) or self._new(key, "constant", (), {}, type_of(value), None)
        self._end, self._values[stroke] = stroke, (value.tobytes(),)
        return stroke

    def _input(self, source: Any, value: Any, type: TensorType, on_gpu: bool | None) -> Stroke:
        stroke = self._special("input", (), type, on_gpu)
        self._sources[stroke], self._values[stroke] = source, value
        return stroke

    def pure_call(self, function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any]) -> Sequence[Tensor]:
        """From the second trace on, this leaps over the function's strokes. Most of a step's are the optimizer's."""
        key = function, *[dispatch.value_of(each) if isinstance(each, Tensor) else each for each in arguments]
        if self._urgent:
            return function(*arguments)
        start = self._end
        if (leap := start.leaps.get(key)) is None:
            known, outer, self.origin = len(self._values), self.origin, self.place()  # finding the line takes long
            try:
                returned = function(*[dispatch.from_node(each) if type(each) is Stroke else each for each in key[1:]])
            finally:
                self.origin = outer
            results = list(map(dispatch.value_of, returned))
            leap = start.leaps[key] = self._end, dict(islice(self._values.items(), known, None)), results
        self._end, values, results = leap
        self._values |= values
        return list(map(dispatch.from_node, results))

    def looping_call(self, function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Tensor, ...]:
        """One stroke, whatever the number of turns."""
        operands = tuple(dispatch.value_of(each) for each in arguments if isinstance(each, Tensor))
        call: Any = self.emit("call", operands, {"function": function, "settings": loops.settings_of(arguments)})
        strokes = [self.emit("result", (call,), {"index": index}) for index in range(len(call.type.parts))]
        urgent, self._urgent = self._urgent, False  # the run has to wait for the last of the results
        results = tuple(map(dispatch.from_node, strokes))
        if urgent:
            self.flush()
        return results

    def feed(self, source: Callable[[], Array], type: TensorType, what: str, undo: Callable[[], None]) -> Node:
        return self._input(Feed(source, undo), source(), type, None)

    def on_host(self, function: Callable[[Array], Array], name: str, operand: Node) -> Node:
        """Has each run call `function`, which gives an array of its operand's type. Equal names mean the same."""
        stroke = self._special("host", (operand,), operand.type, False, name=name)
        self._values[stroke] = function
        self._calls.append(stroke)
        return stroke

    def on_gpu(self, storage: Storage) -> bool:
        return bool(storage.data.on_gpu)

    def moved(self, tensor: Tensor, to_gpu: bool) -> Node:
        return self._special("move", (dispatch.value_of(tensor),), tensor._type, to_gpu)

    def constant_value(self, node: Any) -> Array | None:
        return super().constant_value(node) if node.known else None

    def _evaluated(self, node: Any, operands: list[Array]) -> Array:
        if node.op == "constant":
            return constant_of(node, self._values[node])  # type: ignore[no-any-return]
        if node.op == "move":
            return operands[0]
        attrs = {**node.attrs, "starts": self._values[node]} if node.op in OFFSET_OPS else node.attrs
        return run_operation(node.op, operands, attrs)
