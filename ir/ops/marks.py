"""Marks for where a model's gradient is not that of its forward computation. Only `nn.GraphModule` reads them.

`detach(x)` is `x` without a gradient. `result_of(x, *operands)` is `x` too, but to have its gradient it must be made
anew, by a `function` with `arguments`, in which each Ellipsis stands for an operand. `untrainable(x)` says that the
graph lacks the gradient that `x` would get there, because of a `cause`. Without an operand it stands for any value.
"""

from __future__ import annotations

from hybrid.ir.base.dtypes import bool_
from hybrid.ir.base.types import TensorType
from hybrid.ir.ops.primitives import OPERATIONS, Operation

AROUND_A_VALUE = ("detach", "result_of")
MARKS = (*AROUND_A_VALUE, "untrainable")

OPERATIONS["detach"] = Operation("pointwise", lambda x: x, lambda x: x, version=None)
OPERATIONS["result_of"] = Operation("indexed", lambda x, *_, **__: x, lambda x, *_, **__: x, version=None)
OPERATIONS["untrainable"] = Operation("source", lambda *_, cause: TensorType(bool_, ()), NotImplemented, version=None)
