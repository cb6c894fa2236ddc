"""One of AOTAutograd's graphs as a program, which takes and gives tensors in the layouts that PyTorch has for them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import fx

from hybrid.compiler.program import compiled
from hybrid.core import dispatch, tape
from hybrid.core.torch_tensors import as_array, as_torch
from hybrid.ir.base.dtypes import Array, int64, uint8
from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Size, dim
from hybrid.ir.base.types import TensorType, inverse_order
from hybrid.ir.graph.nodes import Node, Origin
from hybrid.pytorch import interpreter, sizes
from hybrid.pytorch.backend_operators import FUSED
from hybrid.pytorch.import_trace import ImportTrace
from hybrid.pytorch.values import dtype_of
from hybrid.runtime.base.backend import Options
from hybrid.tensors import Tensor

Order: TypeAlias = tuple[int, ...]

_TYPICAL = 1 << 10  # strides are compared as if each dynamic size were this large


class Runner:
    """Takes all the graph's inputs, and ignores those that are `frozen`, by position, into the program."""

    def __init__(self, module: fx.GraphModule, options: Options, frozen: Mapping[int, Array]) -> None:
        self._feeds: list[tuple[int, Callable[[Any], Array]]] = []
        self._trace, self._symbols = ImportTrace(), sizes.Symbols()
        inputs = module.graph.find_nodes(op="placeholder")
        wanted = {n: node.meta["val"] for n, node in enumerate(inputs) if n not in frozen and _matters(node)}
        outputs = module.graph.output_node().all_input_nodes
        examples = [node.meta["val"] for node in outputs]
        with self._trace.active(), tape.recording(False), np.errstate(all="ignore"):
            self._trace.origin = Origin()
            values: dict[int, Any] = {n: dispatch.from_array(array) for n, array in frozen.items()}
            tensors = {n: self._tensor(n, each) for n, each in wanted.items() if isinstance(each, torch.Tensor)}
            values |= {n: self._integer(n, each) for n, each in wanted.items() if n not in tensors}
            values |= {n: self._sized(x, wanted[n]) for n, x in tensors.items()}
            results = interpreter.run(module, list(map(values.get, range(len(inputs)))), FUSED, self._symbols)
            nodes = [_result(*pair) for pair in zip(results, outputs, strict=True)]
        self._finishes, self._draws = list(map(_finish, examples)), self._trace.key is not None
        self._program = compiled(self._trace.builder.finish(nodes), options)
        del self._trace

    def _port(self, position: int, type: TensorType, feed: Callable[[Any], Array]) -> Tensor:
        self._feeds.append((position, feed))
        return dispatch.from_node(self._trace.builder.parameter(f"input{position}", type))

    def _tensor(self, position: int, example: torch.Tensor) -> Tensor:
        """Its port has the axes in the order of its memory, so that a transposed tensor is not copied."""
        order = _order_of(example)
        shape = tuple(self._dimension(example.shape[axis]) for axis in order)
        if order == tuple(range(len(order))):
            return self._port(position, TensorType(dtype_of(example.dtype), shape), as_array)
        port = self._port(position, TensorType(dtype_of(example.dtype), shape), lambda x: as_array(x).transpose(order))
        return dispatch.apply("permute", port, order=inverse_order(order))

    def _dimension(self, size: Any) -> Size:
        if sizes.is_fixed(size):
            return int(sizes.expression_of(size))
        if (expression := sizes.expression_of(size)).is_Symbol:
            return self._symbols.setdefault(expression, dim(expression.name))
        return dim(f"size{next(self._trace.numbers)}")

    def _integer(self, position: int, example: Any) -> Size:
        if not isinstance(example, int | torch.SymInt):
            raise UnsupportedError(f"a graph's inputs must be tensors and integers, got {type(example).__name__}")
        try:
            return sizes.size_of(expression := sizes.expression_of(example), self._symbols)
        except sizes.NoSize:
            pass
        if expression.is_nonnegative:  # as a shape, it is known before anything runs
            size = self._dimension(example)
            self._port(position, TensorType(uint8, (size, 0)), lambda number: np.empty((number, 0), np.uint8))
            return size
        return sizes.read_integer(self._port(position, TensorType(int64, ()), partial(np.array, dtype=np.int64)))

    def _sized(self, x: Tensor, example: torch.Tensor) -> Tensor:
        """With PyTorch's formulas, such as `2*s`, in the place of the port's own names for them."""
        shape = tuple(
            sizes.matched(sizes.expression_of(theirs), size, self._symbols)
            for theirs, size in zip(example.shape, x._type.shape, strict=True)
        )
        if shape == x._type.shape:
            return x
        return dispatch.apply("slice", x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        arrays = [feed(inputs[position]) for position, feed in self._feeds]
        if self._draws:  # from PyTorch's generator, so that its seed decides
            arrays.append(torch.randint(1 << 32, (4,), device="cpu").numpy().astype(np.uint32))
        results = self._program(*arrays)
        results = results if len(self._finishes) > 1 else [results]
        return [finish(result) for finish, result in zip(self._finishes, results, strict=True)]


def _matters(node: fx.Node) -> bool:
    """An integer that nothing reads may still be part of a tensor's size."""
    return bool(node.users) or isinstance(node.meta.get("val"), torch.SymInt)


def _typical(size: Any) -> int:
    if sizes.is_fixed(size):
        return int(sizes.expression_of(size))
    expression = sizes.expression_of(size)
    return int(expression.subs(dict.fromkeys(expression.free_symbols, _TYPICAL)))


def _order_of(example: torch.Tensor) -> Order:
    """The axes from the slowest in memory to the fastest. Those that take no memory keep their places."""
    strides = list(map(_typical, example.stride()))
    axes = [axis for axis, size in enumerate(example.shape) if strides[axis] and _typical(size) != 1]
    ranked = iter(sorted(axes, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in axes else axis for axis in range(example.ndim))


def _result(value: Any, output: fx.Node) -> Node:
    example = output.meta["val"]
    if not isinstance(example, torch.Tensor):
        number = sizes.as_operand(value)
        x = dispatch.scalar_tensor(number, dtype_of(_number_type(example)))
    elif isinstance(value, Tensor):
        x = dispatch.apply("permute", value, order=_order_of(example))
    elif value is None:  # an operator's further result, which PyTorch saves for its backward pass
        raise UnsupportedError(f"the gradient of {output.all_input_nodes[0].target} is not supported")
    else:
        raise UnsupportedError(f"a graph's results must be real tensors and numbers, got one of {example.dtype}")
    node: Node = dispatch.value_of(x)
    return node


def _number_type(example: Any) -> torch.dtype:
    if isinstance(example, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(example, int | torch.SymInt) else torch.float64


def _finish(example: Any) -> Callable[[Array], Any]:
    """From a program's result to what PyTorch expects."""
    if not isinstance(example, torch.Tensor):
        return lambda array: array.item()
    back = inverse_order(_order_of(example))
    if not all(map(sizes.is_fixed, (*example.shape, *example.stride()))):
        return lambda array: as_torch(array.transpose(back))
    shape, strides = tuple(map(_typical, example.shape)), tuple(map(_typical, example.stride()))

    def finish(array: Array) -> Any:
        tensor = as_torch(array.transpose(back))
        if tensor.stride() == strides:
            return tensor
        if all(size < 2 or a == b for size, a, b in zip(shape, strides, tensor.stride(), strict=True)):
            return tensor.as_strided(shape, strides).detach()  # even an axis of one element steers later layouts
        return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="cpu").copy_(tensor)

    return finish
