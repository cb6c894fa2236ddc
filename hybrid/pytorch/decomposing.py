"""PyTorch's own rewriting of a program into pure operators that the table has. It is slow, so only some need it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.export import ExportedProgram

from hybrid.pytorch.interpreter import calls_in, entry_of, is_in_place, name_of

# An operator that is made of others may give back its operand, whatever its schema says. These never do.
_FRESH = (
    "linear", "matmul", "conv", "batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm", "max_pool",
    "avg_pool", "adaptive_", "upsample_", "scaled_dot_product_attention", "softmax", "sym_", "_assert_",
)  # fmt: skip
_UPDATING_STATISTICS = ("batch_norm.default", "instance_norm.default")


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """For each operator that the table lacks, if PyTorch can write it in others."""
    known = {op: rule for op, rule in decomposition_table.items() if isinstance(op, OpOverload)}
    known = {op: rule for op, rule in known.items() if op.namespace == "aten" and not is_in_place(op)}
    known |= torch.export.default_decompositions().materialize()
    return {op: rule for op, rule in known.items() if not entry_of(op) or _hides_writes(op)}


def _hides_writes(op: OpOverload) -> bool:
    return is_in_place(op) or torch.Tag.maybe_aliasing_or_mutating in op.tags or name_of(op) in _UPDATING_STATISTICS


def runnable(program: ExportedProgram) -> ExportedProgram:
    order = {node: number for number, node in enumerate(calls_in(program.graph_module))}
    if all(_runs_as_it_is(node, order) for node in order):
        return program
    return program.run_decompositions(dict(decompositions()))


def _runs_as_it_is(node: fx.Node, order: dict[fx.Node, int]) -> bool:
    if node.op != "call_function" or not entry_of(node.target):
        return False
    if name_of(node.target) in _UPDATING_STATISTICS:
        return not (node.args[5] and node.args[3] is not None)
    if name_of(node.target).endswith("dropout_.default") and not node.args[2]:  # it writes nothing in eval mode
        return True
    if name_of(node.target) == "wrap_with_autocast":
        return not node.args[2]
    return not is_in_place(node.target) or _is_unseen(node, order)


def _is_unseen(write: fx.Node, order: dict[fx.Node, int]) -> bool:
    """Whether only the write's own result shows it, as in `relu_(conv(x))`."""
    reader = write
    while isinstance(written := reader.args[0], fx.Node) and written in order:
        others = (user for user in written.users if user is not reader)
        if not all(user in order and order[user] < order[write] and _is_fresh(user) for user in others):
            return False
        if _is_fresh(written):
            return True
        if not isinstance(written.target, OpOverload) or name_of(written.target).startswith("einsum"):
            return False
        reader = written
    return False


def _is_fresh(node: fx.Node) -> bool:
    """Whether its result shares no memory with an operand."""
    op = node.target
    if not isinstance(op, OpOverload):
        return op is operator.getitem and _is_fresh(node.all_input_nodes[0])
    if name_of(op).startswith(_FRESH):
        return True
    composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return not (composite or "unsafe" in name_of(op) or any(each.alias_info for each in op._schema.returns))
