"""Parts for plans that a test puts together from single kernels, for either device."""

from dataclasses import replace

import numpy as np

import hybrid as hy
from hybrid.ir.base import sizes
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Buffer, Kernel, Loops, Store
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.fusion import fuse
from hybrid.ir.plan.steps import Assign, Loop, ReadSize, Step

WIDTH = 40


def buffer(*shape, dtype=hy.float32):
    return Node("scratch", (), {"name": "x"}, TensorType(dtype, shape))


def step(function, source, target):
    dynamic = {axis: str(size) for axis, size in enumerate(source.shape) if not isinstance(size, int)}
    example = np.zeros([size if isinstance(size, int) else 3 for size in source.shape], source.dtype.numpy)
    plan = fuse(lower(hy.trace(function, example, dynamic=[dynamic])))
    (only,) = plan.steps
    swaps = {plan.inputs[0]: source, plan.outputs[0]: target}
    return replace(only, buffers=tuple(swaps.get(node, node) for node in only.buffers))


def copy(source, target, start=0):
    position = sizes.var("i0", source.type.numel)
    offset = sizes.of_atom(position)
    store = Store(1, start + offset, Expr("load", source.dtype, (), (offset,), 0))
    buffers = tuple(Buffer(node.dtype, node.type.numel, False, node is target) for node in (source, target))
    return Step(Kernel(Loops((position,), ()), (store,), buffers), (source, target), (), {})


def counting_down():
    """Stacks x, x - 1 and so on while the first element is positive, for at most n turns: input, output and entries."""
    x, state, after, rows = buffer(WIDTH), buffer(WIDTH), buffer(WIDTH), buffer(dim("rows"), WIDTH)
    going = buffer(dtype=hy.int64)
    test = step(lambda x: (x[0] > 0).long(), state, going), ReadSize("going", going)
    stack = Assign({"rows": dim("turn") + 1}), copy(state, rows, dim("turn") * WIDTH)
    body = (*stack, step(lambda x: x - 1, state, after), copy(after, state), *test)
    return (x, rows, copy(x, state), Assign({"rows": 0}), *test, Loop("turn", dim("n"), body, dim("going")))
