"""Branches, loops, numbers that are read from tensors, and the checks that a model makes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hybrid.core import dispatch
from hybrid.core.stops import Stops, active_stops
from hybrid.core.traced_size import TracedFloat, TracedTest
from hybrid.ir.base.dtypes import bool_, float64, int64
from hybrid.ir.base.sizes import Size, Sym
from hybrid.ops import control
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import view
from hybrid.pytorch.operators.registry import Examples, operator, operators
from hybrid.pytorch.sizes import Test, as_operand, read_integer, require
from hybrid.tensors import Tensor

Subgraph: TypeAlias = Callable[..., list[Any]]


@operator("_local_scalar_dense item is_nonzero", examples=True)
def _item(x: Tensor, examples: Examples) -> Any:
    if isinstance(examples.result, bool | torch.SymBool):
        return TracedTest(view(converted(x, bool_), ()), "a tensor's value")
    if x.dtype.is_floating_point:
        return TracedFloat(view(converted(x, float64), ()))
    return read_integer(x, statically_known_true(examples.result >= 0))


@operator("_assert_scalar _assert_async", examples=True)
def _assert(test: Any, message: str = "an assertion of the model failed", *, examples: Examples) -> None:
    require(test, message)


@operator("sym_constrain_range sym_constrain_range_for_size")
def _constrain(size: Size, min: int | None = None, max: int | None = None) -> None:
    if min is not None:
        require(Test(size - min), f"the model needs a value of at least {min}")
    if max is not None:
        require(Test(max - size), f"the model needs a value of at most {max}")


def _packed(values: Sequence[Any]) -> list[Any]:
    """Regions give tensors only."""
    return [dispatch.scalar_tensor(x, int64) if type(x) in (int, Sym) else as_operand(x) for x in values]


def _unpacked(values: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    return [read_integer(x) if type(old) in (int, Sym) else x for x, old in zip(values, like, strict=True)]


@operator("cond")
def _cond(test: Any, then: Subgraph, otherwise: Subgraph, operands: Sequence[Any]) -> list[Any]:
    returned: list[Any] = []

    def branch(graph: Subgraph) -> list[Any]:
        returned[:] = graph(*operands)
        return _packed(returned)

    return _unpacked(control.cond(as_operand(test), lambda: branch(then), lambda: branch(otherwise)), returned)


@operator("while_loop")
def _while_loop(test: Subgraph, body: Subgraph, carried: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    last = control.while_loop(
        lambda *values: as_operand(test(*_unpacked(values, carried), *others)[0]),
        lambda *values: _packed(body(*_unpacked(values, carried), *others)),
        _packed(carried),
    )
    return _unpacked(last, carried)


@operator("scan")
def _scan(step: Subgraph, carried: Sequence[Tensor], sequences: Sequence[Tensor], others: Sequence[Any]) -> list[Any]:
    def turn(*values: Tensor) -> tuple[list[Any], list[Any]]:
        results = step(*values, *others)
        return results[: len(carried)], results[len(carried) :]

    last, stacks = control.scan(turn, carried, sequences)
    return [*last, *stacks]


@operator("hybrid.untrainable")
def _untrainable(x: Tensor, cause: str) -> None:
    cast(Stops, active_stops()).refuse(x, cause)


operators(
    {
        "hybrid.detach": lambda x: dispatch.apply("detach", x),
        "map_impl": lambda step, sequences, others: _scan(step, [], sequences, others),
        "wrap_with_set_grad_enabled": lambda _, graph, *operands: graph(*operands),
        # Where it is on, `runnable` has PyTorch write out the conversions.
        "wrap_with_autocast": lambda _device, _dtype, _on, _cache, graph, *operands: graph(*operands),
        "_assert_tensor_metadata": lambda *_, **__: None,  # export has checked it
    }
)
