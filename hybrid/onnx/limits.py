"""How large a model may be. Each limit is far above real use, and keeps a small hostile file from costing much."""

from __future__ import annotations

import math

from hybrid.ir.errors import FormatError
from hybrid.ir.sizes import Shape
from hybrid.ir.type_rules import MAX_RANK

MAX_ELEMENTS = 1 << 34  # in one tensor
MAX_COMPUTED = 1 << 26  # elements in a constant that is computed at import, to find a shape or an index
MAX_NODES = 500_000  # with functions inlined and loops unrolled
MAX_NESTING = 32  # of subgraphs and function calls
MAX_LIST = 4096  # elements in a shape or a list of axes; tensors in a sequence


def check_shape(shape: Shape, what: str) -> None:
    if len(shape) > MAX_RANK:
        raise FormatError(f"{what} has {len(shape)} axes, and the limit is {MAX_RANK}")
    fixed = [size for size in shape if isinstance(size, int) and size]
    if min(fixed, default=0) < 0:
        raise FormatError(f"{what} has a negative size in its shape {list(shape)}")
    if math.prod(fixed) > MAX_ELEMENTS:
        raise FormatError(f"{what} has the shape {list(shape)}, which is past the limit of {MAX_ELEMENTS:,} elements")
