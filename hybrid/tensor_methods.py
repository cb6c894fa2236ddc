"""The common functions of `hybrid.ops` as a tensor's methods and operators. `catalog.py` has the rarer ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from hybrid.core import misuse
from hybrid.ir.base import dtypes
from hybrid.ir.base.dtypes import DType
from hybrid.ops import (
    indexing,
    matrices,
    pointwise,
    products,
    promotion,
    reductions,
    sampling,
    selection,
    shapes,
    subscripts,
    tensor_types,
    transcendental,
)
from hybrid.ops.in_place import in_place
from hybrid.ops.operators import Binary, arithmetic, forward, reflected

if TYPE_CHECKING:
    from hybrid.ops.formats import MemoryFormat
    from hybrid.tensors import Tensor


def _converter(dtype: DType) -> Callable[..., Tensor]:
    def convert(self: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
        return self.to(dtype, memory_format=memory_format) if memory_format else promotion.converted(self, dtype)

    convert.__doc__ = f"The tensor as {dtype}: itself if it has that type, and else a copy."
    return convert


class TensorMethods:
    """A base of `Tensor` that has no state."""

    __slots__ = ()

    # Writing in place

    add_ = __iadd__ = in_place(pointwise.add)
    sub_ = __isub__ = in_place(pointwise.sub)
    mul_ = __imul__ = in_place(pointwise.mul)
    div_ = __itruediv__ = in_place(pointwise.div)
    pow_ = __ipow__ = in_place(pointwise.pow)
    floor_divide_ = __ifloordiv__ = in_place(pointwise.floor_divide)
    remainder_ = __imod__ = in_place(pointwise.remainder)
    bitwise_and_ = __iand__ = in_place(pointwise.bitwise_and)
    bitwise_or_ = __ior__ = in_place(pointwise.bitwise_or)
    bitwise_xor_ = __ixor__ = in_place(pointwise.bitwise_xor)
    __ilshift__, __irshift__ = in_place(pointwise.bitwise_left_shift), in_place(pointwise.bitwise_right_shift)
    clamp_ = in_place(pointwise.clamp)
    masked_fill_ = in_place(pointwise.masked_fill)
    addcmul_, addcdiv_, lerp_ = in_place(pointwise.addcmul), in_place(pointwise.addcdiv), in_place(pointwise.lerp)
    neg_, abs_, sqrt_ = in_place(pointwise.neg), in_place(pointwise.abs), in_place(pointwise.sqrt)
    exp_, tanh_ = in_place(transcendental.exp), in_place(transcendental.tanh)
    sigmoid_ = in_place(transcendental.sigmoid)
    tril_, triu_ = in_place(matrices.tril), in_place(matrices.triu)
    relu_ = in_place(pointwise.relu)
    scatter_, scatter_add_ = indexing.scatter_, indexing.scatter_add_

    # Operators

    __add__, __radd__ = arithmetic(pointwise.add), arithmetic(pointwise.add, mirrored=True)
    __sub__, __rsub__ = arithmetic(pointwise.sub), arithmetic(pointwise.sub, mirrored=True)
    __mul__, __rmul__ = arithmetic(pointwise.mul), arithmetic(pointwise.mul, mirrored=True)
    __truediv__, __rtruediv__ = arithmetic(pointwise.div), arithmetic(pointwise.div, mirrored=True)
    __floordiv__, __rfloordiv__ = forward(pointwise.floor_divide), reflected(pointwise.floor_divide)
    __mod__, __rmod__ = forward(pointwise.remainder), reflected(pointwise.remainder)
    __pow__, __rpow__ = forward(pointwise.pow), reflected(pointwise.pow)
    __and__, __rand__ = forward(pointwise.bitwise_and), reflected(pointwise.bitwise_and)
    __or__, __ror__ = forward(pointwise.bitwise_or), reflected(pointwise.bitwise_or)
    __xor__, __rxor__ = forward(pointwise.bitwise_xor), reflected(pointwise.bitwise_xor)
    __lshift__, __rshift__ = forward(pointwise.bitwise_left_shift), forward(pointwise.bitwise_right_shift)
    __rlshift__, __rrshift__ = reflected(pointwise.bitwise_left_shift), reflected(pointwise.bitwise_right_shift)
    __lt__, __le__ = forward(pointwise.lt), forward(pointwise.le)
    __gt__, __ge__ = forward(pointwise.gt), forward(pointwise.ge)
    __eq__, __ne__ = forward(pointwise.eq), forward(pointwise.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__
    __neg__, __abs__, __invert__ = pointwise.neg, pointwise.abs, pointwise.bitwise_not
    __pos__ = pointwise.positive
    __matmul__ = cast(Binary, misuse.explaining(products.matmul, "matmul"))
    __getitem__, __setitem__ = subscripts.getitem, subscripts.setitem

    # Methods

    abs, neg, sign, square = pointwise.abs, pointwise.neg, pointwise.sign, pointwise.square
    exp, expm1, log, log1p = transcendental.exp, transcendental.expm1, transcendental.log, transcendental.log1p
    sqrt, rsqrt, reciprocal = pointwise.sqrt, pointwise.rsqrt, pointwise.reciprocal
    sin, cos, tan, atan = transcendental.sin, transcendental.cos, transcendental.tan, transcendental.atan
    tanh, sigmoid, erf = transcendental.tanh, transcendental.sigmoid, transcendental.erf
    relu, clone, clip = pointwise.relu, pointwise.clone, pointwise.clamp
    floor, ceil, round, trunc = pointwise.floor, pointwise.ceil, pointwise.round, pointwise.trunc
    add, sub, mul, div, pow = pointwise.add, pointwise.sub, pointwise.mul, pointwise.div, pointwise.pow
    floor_divide, fmod, remainder = pointwise.floor_divide, pointwise.fmod, pointwise.remainder
    maximum, minimum, clamp, masked_fill = pointwise.maximum, pointwise.minimum, pointwise.clamp, pointwise.masked_fill
    eq, ne, lt, le, gt, ge = pointwise.eq, pointwise.ne, pointwise.lt, pointwise.le, pointwise.gt, pointwise.ge
    isnan, isinf, isfinite = pointwise.isnan, pointwise.isinf, pointwise.isfinite
    log2, log10 = transcendental.log2, transcendental.log10
    addcmul, addcdiv, lerp, nan_to_num = pointwise.addcmul, pointwise.addcdiv, pointwise.lerp, pointwise.nan_to_num
    logical_not, logical_and, logical_or = pointwise.logical_not, pointwise.logical_and, pointwise.logical_or
    isclose, allclose, equal = pointwise.isclose, reductions.allclose, reductions.equal

    view, reshape, flatten, unflatten = shapes.view, shapes.reshape, shapes.flatten, shapes.unflatten
    squeeze, unsqueeze, expand, repeat = shapes.squeeze, shapes.unsqueeze, shapes.expand, shapes.repeat
    permute, transpose, t, movedim = shapes.permute, shapes.transpose, shapes.t, shapes.movedim
    narrow, flip, split, chunk, unbind = shapes.narrow, shapes.flip, shapes.split, shapes.chunk, shapes.unbind
    stride, is_contiguous, contiguous = shapes.stride, shapes.is_contiguous, shapes.contiguous
    view_as, reshape_as, expand_as = shapes.view_as, shapes.reshape_as, shapes.expand_as
    roll, unfold, repeat_interleave = shapes.roll, shapes.unfold, indexing.repeat_interleave
    tril, triu, diagonal, diag = matrices.tril, matrices.triu, matrices.diagonal, matrices.diag
    dot, mv, mm, bmm, outer = products.dot, products.mv, products.mm, products.bmm, products.outer

    sum, prod, mean, var, std = reductions.sum, reductions.prod, reductions.mean, reductions.var, reductions.std
    max, min, amax, amin = reductions.max, reductions.min, reductions.amax, reductions.amin
    argmax, argmin, all, any = reductions.argmax, reductions.argmin, reductions.all, reductions.any
    softmax, log_softmax, logsumexp = reductions.softmax, reductions.log_softmax, reductions.logsumexp
    cumsum, sort, argsort, topk = reductions.cumsum, reductions.sort, reductions.argsort, reductions.topk
    norm, multinomial = reductions.norm, sampling.multinomial

    gather, index_select = indexing.gather, indexing.index_select
    masked_select, nonzero, unique = selection.masked_select, selection.nonzero, selection.unique
    scatter, scatter_add, matmul = indexing.scatter, indexing.scatter_add, products.matmul

    type = tensor_types.of_type
    byte, char, short = _converter(dtypes.uint8), _converter(dtypes.int8), _converter(dtypes.int16)
    bfloat16 = _converter(dtypes.bfloat16)
    half, float, double = _converter(dtypes.float16), _converter(dtypes.float32), _converter(dtypes.float64)
    bool, int, long = _converter(dtypes.bool_), _converter(dtypes.int32), _converter(dtypes.int64)


misuse.explain_methods(TensorMethods)
