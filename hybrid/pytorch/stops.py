"""Where a PyTorch model stops or replaces its gradient, as two operators that outlast PyTorch's rewriting."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._ops import OpOverload
from torch.autograd.function import _SingleLevelFunction

from hybrid.pytorch.interpreter import is_in_place, name_of

_LIBRARY = torch.library.Library("hybrid", "FRAGMENT")
_LIBRARY.define("detach(Tensor x) -> Tensor")
_LIBRARY.define("untrainable(Tensor x, str cause) -> ()")
_LIBRARY.impl("detach", lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device), "Meta")
_LIBRARY.impl("untrainable", lambda x, cause: None, "Meta")
# PyTorch computes with small constants, such as `torch.tensor(0.5)`, while it traces.
_LIBRARY.impl("detach", torch.clone, "CPU")
_LIBRARY.impl("untrainable", lambda x, cause: None, "CPU")
_DETACH, _UNTRAINABLE = torch.ops.hybrid.detach.default, fx.node.has_side_effect(torch.ops.hybrid.untrainable.default)


@contextmanager
def noting_custom_functions() -> Iterator[None]:
    """Export keeps only the `forward` of a `torch.autograd.Function`."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        for each in filter(_is_float, args):
            _UNTRAINABLE(each, f"the custom function {function.__name__}")
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)

    with mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)):  # `Function.apply` may be bound already
        yield


@contextmanager
def marked(module: fx.GraphModule) -> Iterator[None]:
    """For the length of the block, whatever reads a tensor without a history reads it through `detach`.

    That gives a new tensor, so it comes just before each reader, and views and writes stay as they were.
    """
    with ExitStack() as undo:
        _mark(module, None, undo)
        yield


def _mark(module: fx.GraphModule, block: fx.Node | None, undo: ExitStack) -> None:
    """`block` is the call that runs this graph with gradients off."""
    causes: dict[fx.Node, fx.Node] = {}  # for each value without a history, the node that it owes this to

    def insert(before: fx.Node, cause: fx.Node, op: Any, x: fx.Node, *settings: Any) -> fx.Node:
        with module.graph.inserting_before(before):
            node = module.graph.call_function(op, (x, *settings))
        node.meta = {key: cause.meta[key] for key in ("stack_trace", "nn_module_stack") if key in cause.meta}
        node.meta["val"] = x.meta["val"] if op is _DETACH else None
        undo.callback(module.graph.erase_node, node)
        return node

    for node in list(module.graph.nodes):
        name = name_of(node.target) if node.op == "call_function" else ""
        first = node.args[0] if node.args and isinstance(node.args[0], fx.Node) else None
        is_block = name == "wrap_with_set_grad_enabled" and not node.args[0]
        for inner in (each for each in node.all_input_nodes if each.op == "get_attr"):
            if isinstance(graph := operator.attrgetter(str(inner.target))(module), fx.GraphModule):
                _mark(graph, node if is_block else None, undo)
        example = node.meta.get("val")
        if node.op == "placeholder" and block:
            causes[node] = block
        elif is_block or name.startswith("detach") or (name and _is_float(example) and example.is_inference()):
            causes[node] = node
        elif first in causes and _is_view(node):
            causes[node] = causes[first]
        elif not (block and node.op == "output"):
            written = first if is_in_place(node.target) else None
            for x in (each for each in node.all_input_nodes if _is_float(each.meta.get("val"))):
                if x in causes and x is not written:
                    detached = insert(node, causes[x], _DETACH, x)
                    node.replace_input_with(x, detached)
                    undo.callback(node.replace_input_with, detached, x)
                elif written in causes:
                    insert(node, node, _UNTRAINABLE, x, "a write in place under no_grad, or to a detached tensor")
            if written in causes:
                causes[node] = causes[written]


def _is_float(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.is_floating_point()


def _is_view(node: fx.Node) -> bool:
    return node.target is operator.getitem or (isinstance(node.target, OpOverload) and node.target.is_view)
