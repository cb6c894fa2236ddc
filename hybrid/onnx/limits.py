"""How large a model may be. Each limit is far above real use, and keeps a small hostile file from costing much."""

from __future__ import annotations

import math

from hybrid.ir.base.errors import FormatError, UnsupportedError
from hybrid.ir.base.sizes import Shape, Size, terms_of
from hybrid.ir.ops.type_rules import MAX_RANK

MAX_ELEMENTS = 1 << 34  # in one tensor
MAX_COMPUTED = 1 << 26  # elements in all the constants that are computed at import, to find shapes and indices
MAX_NODES = 500_000  # with functions inlined and loops unrolled
MAX_NESTING = 32  # of subgraphs and function calls
MAX_LIST = 4096  # elements in a shape or a list of axes; tensors in a sequence
MAX_FACTORS = 256  # in the expression of a size, or of a tensor's count of elements


def factor_count(size: Size) -> int:
    return sum(len(atoms) + 1 for atoms, _ in terms_of(size))


def check_shape(shape: Shape, what: str) -> None:
    if len(shape) > MAX_RANK:
        raise FormatError(f"{what} has {len(shape)} axes, and the limit is {MAX_RANK}")
    fixed = [size for size in shape if isinstance(size, int) and size]
    if min(fixed, default=0) < 0:
        raise FormatError(f"{what} has a negative size in its shape {list(shape)}")
    if math.prod(fixed) > MAX_ELEMENTS:
        raise FormatError(f"{what} has the shape {list(shape)}, which is past the limit of {MAX_ELEMENTS:,} elements")
    symbolic = [size for size in shape if not isinstance(size, int)]
    if max(math.prod(len(size.terms) for size in symbolic), *map(factor_count, symbolic), 0) > MAX_FACTORS:
        raise UnsupportedError(f"the sizes of {what} are past the limit of {MAX_FACTORS} factors; `sizes` fixes them")
