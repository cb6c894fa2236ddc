"""The trace of a step. Tensors from outside it become inputs, and writes to them become updates."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from hybrid.core import dispatch
from hybrid.core.capture import Trace, settled
from hybrid.core.storage import Storage
from hybrid.core.tensor import Tensor
from hybrid.ir.dtypes import Array
from hybrid.ir.graph import Node
from hybrid.ir.sizes import evaluate
from hybrid.ir.types import TensorType
from hybrid.steps.stages import HostCall
from hybrid.steps.watch import Watch


class StepTrace(Trace):
    inference = False

    def __init__(self) -> None:
        super().__init__()
        self.sources: list[Callable[[], Any]] = []  # the value of each input after the step's own arguments
        self.undoers: list[Callable[[], None]] = []
        self.live: dict[Storage, Node] = {}
        self.written: dict[Storage, Node] = {}
        self.host_calls: list[HostCall] = []
        self.assumptions: list[Watch] = []
        self.differentiates = False
        self.first_gradients: dict[Tensor, Tensor | None] = {}  # stand-ins for those from before the call

    def _input(self, name: str, source: Callable[[], Any], type: TensorType) -> Node:
        self.sources.append(source)
        return self.builder.parameter(f"{name}{len(self.builder.parameters)}", type)

    def capture(self, storage: Storage) -> Node:
        settled(storage)
        self.live[storage] = self._input("state", partial(getattr, storage, "data"), storage.type)
        return self.live[storage]

    def write(self, storage: Storage, node: Node) -> None:
        if storage.owner is self:
            storage.data = node
        else:
            self.read(storage)
            self._captured[storage] = self.written[storage] = node

    def feed(self, source: Callable[[], Array], type: TensorType, what: str, undo: Callable[[], None]) -> Node:
        self.undoers.append(undo)
        return self._input("fed", source, type)

    def on_host(self, function: Callable[[Array], Array], operand: Node) -> Node:
        """Has each run call `function`, which gives an array of its operand's type, in the middle of the step."""
        unused = np.zeros([evaluate(size, {}) for size in operand.shape], operand.dtype.numpy)
        self.host_calls.append(HostCall(function, operand, self._input("host", lambda: unused, operand.type)))
        return self.host_calls[-1].result

    def assume(self, what: str, read: Callable[[], object]) -> None:
        self.assumptions.append(Watch(what, read, read()))

    def _is_outside(self, tensor: Tensor) -> bool:
        return tensor._storage.owner is not self or tensor in self.rebound

    def set_gradient(self, tensor: Tensor, gradient: Tensor | None) -> None:
        self.differentiates = True
        super().set_gradient(tensor, gradient)

    def gradient(self, tensor: Tensor) -> Tensor | None:
        """A gradient that is read before it is set comes from before the call."""
        if tensor not in self._gradients and self._is_outside(tensor):
            self.assume("whether a gradient exists when the step starts", lambda: tensor._grad is None)
            self._gradients[tensor] = self.first_gradients[tensor] = None
            if tensor._grad is not None:
                node = self._input("grad", lambda: dispatch.value_of(tensor._grad), tensor._type)  # type: ignore[arg-type]
                self._gradients[tensor] = self.first_gradients[tensor] = dispatch.from_node(node)
        return self._gradients.get(tensor)

    def new_gradients(self) -> dict[Tensor, Tensor | None]:
        """The gradients that the step leaves behind, where they are not those that it found."""

        def kept(tensor: Tensor, last: Tensor | None) -> bool:
            first = self.first_gradients.get(tensor)
            if first is None or last is None:
                return first is last and tensor in self.first_gradients
            return last._storage is first._storage and last._step is None

        return {x: last for x, last in self._gradients.items() if self._is_outside(x) and not kept(x, last)}
