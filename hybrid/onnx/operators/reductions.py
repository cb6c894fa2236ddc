"""Reductions, running sums and sorting."""

from __future__ import annotations

from collections.abc import Callable

from hybrid.core.dispatch import apply, from_node, scalar_tensor, value_of
from hybrid.ir.base.dtypes import float64, int64
from hybrid.ir.base.sizes import product
from hybrid.ir.base.types import require_at_least
from hybrid.ir.graph.nodes import Node
from hybrid.onnx.known import Fixed, integer_of, shape_of
from hybrid.onnx.operators.registry import operator
from hybrid.onnx.operators.shapes import axes_of
from hybrid.onnx.run_time_sizes import Counts, as_count, entry_of
from hybrid.ops import padding, reductions, sequential
from hybrid.ops.indexing import positions
from hybrid.ops.pointwise import sub, where
from hybrid.ops.promotion import converted
from hybrid.ops.shapes import axis_of, reversed_along, strided, view
from hybrid.tensors import Tensor

Axes = tuple[int, ...]


def _reduction(name: str, over: Callable[[Tensor, Axes], Tensor], on_floats: bool = False) -> None:
    def build(x: Tensor, axes: Fixed | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        along = tuple(sorted(axes_of(() if axes is None else axes, x.ndim)))
        if not along and not noop_with_empty_axes:
            along = tuple(range(x.ndim))
        result = converted(over(converted(x, float64) if on_floats and x.dtype.is_integer else x, along), x.dtype)
        return result if keepdims else view(result, [n for axis, n in enumerate(shape_of(x)) if axis not in along])

    operator(name, widened=True)(build)


def _primitive(op: str) -> Callable[[Tensor, Axes], Tensor]:
    return lambda x, axes: apply(op, x, axes=axes) if axes else x


total = _primitive("sum")


def mean(x: Tensor, axes: Axes) -> Tensor:
    return apply("div", total(x, axes), scalar_tensor(product(shape_of(x)[axis] for axis in axes), x.dtype))


def _mean_without_overflow(x: Tensor, axes: Axes) -> Tensor:
    """The sum of narrow integers may overflow where their mean does not."""
    return mean(converted(x, int64) if x.dtype.is_integer and x.dtype.itemsize < 8 else x, axes)


_reduction("ReduceSum", total)
_reduction("ReduceProd", _primitive("prod"))
_reduction("ReduceMax", _primitive("max"))
_reduction("ReduceMin", _primitive("min"))
_reduction("ReduceMean", _mean_without_overflow)
_reduction("ReduceL1", lambda x, axes: total(x.abs(), axes))
_reduction("ReduceSumSquare", lambda x, axes: total(x * x, axes))
_reduction("ReduceL2", lambda x, axes: total(x * x, axes).sqrt(), on_floats=True)
_reduction("ReduceLogSum", lambda x, axes: total(x, axes).log(), on_floats=True)
_reduction("ReduceLogSumExp", lambda x, axes: reductions.logsumexp(x, axes, True) if axes else x, on_floats=True)


def _arg_extreme(search: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def build(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        axis = axis_of(axis, x.ndim)
        if select_last_index:
            return sub(shape_of(x)[axis] - 1, search(reversed_along(x, axis), axis, bool(keepdims)))
        return search(x, axis, bool(keepdims))

    return build


operator("ArgMax")(_arg_extreme(reductions.argmax))
operator("ArgMin")(_arg_extreme(reductions.argmin))


def _over_rows(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def build(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        axis, shape = axis_of((1 if opset < 13 else -1) if axis is None else axis, x.ndim), shape_of(x)
        if opset >= 13 or axis == x.ndim - 1:
            return function(x, axis)
        # Before opset 13, a row was all the axes from `axis` on.
        return view(function(view(x, *shape[:axis], product(shape[axis:])), axis), shape)

    return build


def _log_of_total(shifted: Tensor, axes: Axes) -> Tensor:
    """Unlike PyTorch, the standard keeps a log probability near 0, so the largest term's 1 stays out of the sum."""
    largest = shifted == 0
    ties = total(converted(largest, shifted.dtype), axes) - 1
    return (total(where(largest, 0, shifted.exp()), axes) + ties).log1p()


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - apply("max", x, axes=(axis,))
    return shifted - _log_of_total(shifted, (axis,))


@operator("Log")
def log(x: Tensor) -> Tensor:
    """A log softmax that is spelled out is as exact as the operator."""
    match value_of(x):
        case Node(op="sum", inputs=[Node(op="exp", inputs=[Node(op="sub", inputs=[scores, peak]) as shifted])]) as node:
            if (peak.op, peak.inputs, peak.attrs) == ("max", (scores,), node.attrs):
                return _log_of_total(from_node(shifted), node.attrs["axes"])
    return apply("log", x)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return converted(positions(shape_of(x), axis) == reductions.argmax(x, axis, True), x.dtype)


softmax = operator("Softmax")(_over_rows(reductions.softmax))
operator("LogSoftmax", widened=True)(_over_rows(_log_softmax))
operator("Hardmax")(_over_rows(_hardmax))


def _running(accumulate: Callable[[Tensor, int], Tensor], neutral: int) -> Callable[..., Tensor]:
    def build(x: Tensor, axis: Fixed, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        along = axis_of(integer_of(axis), x.ndim)
        result = accumulate(reversed_along(x, along) if reverse else x, along)
        if exclusive:
            margins = [(int(each == along), 0) for each in range(x.ndim)]
            result = strided(padding.pad(result, margins, neutral), along, 0, shape_of(x)[along])
        return reversed_along(result, along) if reverse else result

    return build


operator("CumSum")(_running(lambda x, axis: apply("cumsum", x, axis=axis), 0))
operator("CumProd", widened=True)(_running(sequential.cumprod, 1))


@operator("TopK")
def top_k(x: Tensor, k: Counts, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """Always sorted, which satisfies either value of `sorted`."""
    count = as_count(entry_of(k))
    require_at_least(count, 0, lambda: f"k cannot be negative, got {count}")
    return reductions.topk(x, count, axis, bool(largest))
