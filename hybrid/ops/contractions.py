"""The rarer products, and distances between rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hybrid.core import fused
from hybrid.ir.base.dtypes import bool_, float16, is_integer
from hybrid.ir.base.errors import ArgumentError, DTypeError, ShapeError
from hybrid.ir.base.sizes import product
from hybrid.ir.base.types import require_equal, with_rank
from hybrid.ops import arranging, pointwise, products, shapes
from hybrid.ops.promotion import converted, widened
from hybrid.ops.shapes import axis_of, view

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

_CDIST_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")


def _zeroed(x: Tensor) -> Tensor:
    return x.masked_fill(x.new_ones((), dtype=bool_), 0)


def _added(x: Tensor, multiply: Callable[..., Tensor], a: Tensor, b: Tensor, beta: float, alpha: float) -> Tensor:
    """With a factor of 0, not even a NaN counts, except in an outer product."""
    if alpha != 1 and x.dtype is float16:  # the product may overflow before it is scaled
        return converted(_added(widened(x), multiply, widened(a), widened(b), beta, alpha), float16)
    term = multiply(a, b)
    if not (x.dtype.is_floating_point or term.dtype.is_floating_point):
        if beta % 1 or alpha % 1:
            raise DTypeError(f"expected whole numbers as beta and alpha for {x.dtype}, got {beta} and {alpha}")
        beta, alpha = map(bool if x.dtype is term.dtype is bool_ else int, (beta, alpha))
    x = shapes.expand_as(x, term)
    kept = x if beta == 1 else x * beta if beta else _zeroed(x)
    return pointwise.add(kept, term if alpha or multiply is products.outer else _zeroed(term), alpha=alpha)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _added(input, products.mm, mat1, mat2, beta, alpha)


def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    return _added(input, products.mv, mat, vec, beta, alpha)


def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    return _added(input, products.outer, vec1, vec2, beta, alpha)


def baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _added(input, products.bmm, batch1, batch2, beta, alpha)


def addbmm(input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    return _added(input, lambda a, b: products.bmm(a, b).sum(0, dtype=a.dtype), batch1, batch2, beta, alpha)


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """The product summed over so many last axes of `a` and first ones of `b`, or over two lists of axes.

    >>> hy.tensordot(hy.ones(2, 3, 4), hy.ones(3, 4, 5), 2).shape
    (2, 5)
    """
    pair = (range(-dims, 0), range(dims)) if is_integer(dims) else dims
    if len(pair) != 2 or len(pair[0]) != len(pair[1]) or (is_integer(dims) and dims < 0):
        raise ArgumentError(f"tensordot: expected a count or two equally long lists of dims, got {dims}")
    ours, theirs = ([axis_of(dim, x.ndim) for dim in each] for x, each in zip((a, b), pair, strict=True))
    for mine, other in zip(ours, theirs, strict=True):
        require_equal(a._type.shape[mine], b._type.shape[other], lambda: f"tensordot: {a.shape} does not fit {b.shape}")
    left, right = shapes.movedim(a, ours, range(-len(ours), 0)), shapes.movedim(b, theirs, range(len(ours)))
    rows, columns = left._type.shape[: a.ndim - len(ours)], right._type.shape[len(ours) :]
    depth = product(right._type.shape[: len(ours)])
    return view(view(left, product(rows), depth) @ view(right, depth, product(columns)), (*rows, *columns))


def inner(input: Tensor, other: Tensor) -> Tensor:
    """The product summed over the last axis of each."""
    return tensordot(input, other, ([-1], [-1])) if input.ndim and other.ndim else input * other


def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product."""
    rank = max(input.ndim, other.ndim)
    outer, block = with_rank(input._type.shape, rank), with_rank(other._type.shape, rank)
    left = view(input, [n for size in outer for n in (size, 1)])
    right = view(other, [n for size in block for n in (1, size)])
    return view(left * right, [a * b for a, b in zip(outer, block, strict=True)])


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, or along the first axis of size 3."""
    if dim is None:
        dim = input._type.shape.index(3) if 3 in input._type.shape else -1
    if input.ndim != other.ndim or any(x._type.shape[axis_of(dim, x.ndim)] != 3 for x in (input, other)):
        raise ShapeError(f"cross: expected 3 elements along dim {dim} of {list(input.shape)} and {list(other.shape)}")
    return input.roll(-1, dim) * other.roll(1, dim) - input.roll(1, dim) * other.roll(-1, dim)


def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise ShapeError(f"trace: expected a matrix, got shape {list(input.shape)}")
    return input.diagonal().sum()


@fused.fused(fused.all_axes, lambda a, b, p: a.numel() * b.shape[-2])
def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    return (a.unsqueeze(-2) - b.unsqueeze(-3)).norm(p, -1)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _CDIST_MODES[0]) -> Tensor:
    """The p-norm distance from each row of `x1` to each of `x2`.

    As in PyTorch, Euclidean ones among over 25 rows come from a matrix product, which is faster and less exact.

    >>> hy.cdist(hy.ones(4, 2), hy.ones(3, 2)).shape
    (4, 3)
    """
    if compute_mode not in _CDIST_MODES or not p >= 0:
        raise ArgumentError(f"cdist: expected p >= 0 and one of {', '.join(_CDIST_MODES)}; got {p}, {compute_mode!r}")
    message = f"cdist: expected matrices with rows of one length, got {list(x1.shape)} and {list(x2.shape)}"
    if min(x1.ndim, x2.ndim) < 2:
        raise ShapeError(message)
    require_equal(x1._type.shape[-1], x2._type.shape[-1], lambda: message)
    many = any(isinstance(rows := x._type.shape[-2], int) and rows > 25 for x in (x1, x2))
    if p != 2 or not (compute_mode == _CDIST_MODES[1] or (many and compute_mode == _CDIST_MODES[0])):
        return _distances(x1, x2, p)
    squares = x1.square().sum(-1, True) + x2.square().sum(-1).unsqueeze(-2) - 2 * (x1 @ x2.mT)
    return pointwise.where(squares <= 0, 0, pointwise.where(squares <= 0, 1, squares).sqrt())


def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The p-norm distance between each two rows of a matrix."""
    if input.ndim != 2:
        raise ShapeError(f"pdist: expected a matrix, got shape {list(input.shape)}")
    first, second = arranging.triu_indices(len(input), len(input), 1, device=input.device)
    return cdist(input, input, p, _CDIST_MODES[2])[first, second]
