"""Importing a subgraph aside, to see its types and checks before deciding how, or whether, to use it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hybrid.core import dispatch
from hybrid.ir.base.errors import Error, FormatError
from hybrid.ir.graph.builder import Builder
from hybrid.ir.graph.nodes import Node, ancestors
from hybrid.onnx.known import Source, import_trace
from hybrid.tensors import Tensor

if TYPE_CHECKING:
    from hybrid.onnx.operators.registry import Value


class Rehearsal:
    """Runs `subgraph` once. Running it again to use it would double the work at each level of nesting."""

    def __init__(self, subgraph: Callable[[], list[Value]]) -> None:
        trace = import_trace()
        real = trace.builder
        self._builder = trace.builder = Builder()
        self._builder.parameters, self._builder.conditions = real.parameters, dict(real.conditions)
        self._results: list[Any] = []
        self.error: Error | None = None
        try:
            with self._builder.active():
                self._results = _mapped(subgraph(), Tensor, dispatch.value_of)
        except FormatError:
            raise
        except Error as error:  # it matters only if the subgraph is used
            self.error = error
        finally:
            trace.builder = real
        self._adds_checks = len(self._builder.conditions) > len(real.conditions)

    @property
    def tensors(self) -> list[Node] | None:
        """The results, if all are tensors."""
        return self._results if not self.error and all(isinstance(each, Node) for each in self._results) else None

    @property
    def can_fail(self) -> bool:
        """Whether some call could stop on a size or an index in it."""
        indexing = (node for node in self._nodes() if node.op in ("take", "scatter", "bounded", "recur"))
        return self._adds_checks or any(import_trace().source(node) is not Source.CONSTANTS for node in indexing)

    def _nodes(self) -> list[Node]:
        roots: list[Node] = []
        _mapped(self._results, Node, roots.append)
        position = self._builder.position
        return sorted((n for n in ancestors(roots, lambda n: position(n) < 0) if position(n) >= 0), key=position)

    def performed(self, stand_ins: Mapping[Node, Tensor] | None = None) -> list[Value]:
        """The results in the real graph, with tensors in the place of the nodes that stood in for them."""
        if self.error:
            raise self.error
        builder = import_trace().builder
        copies = {node: dispatch.value_of(tensor) for node, tensor in (stand_ins or {}).items()}
        builder.conditions.update(self._builder.conditions)
        for node in self._nodes():
            builder.origin = node.origin
            copies[node] = builder.add(node.op, tuple(copies.get(x, x) for x in node.inputs), node.attrs, node.type)
        return _mapped(self._results, Node, lambda node: dispatch.from_node(copies.get(node, node)))


def _mapped(values: list[Any], kind: type, change: Callable[[Any], Any]) -> list[Any]:
    """With `change` applied to each value of a kind, in sequences too."""
    return [
        change(v) if isinstance(v, kind) else _mapped(v, kind, change) if isinstance(v, list) else v for v in values
    ]
