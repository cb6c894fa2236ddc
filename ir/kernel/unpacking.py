"""One element of a packed matrix as an expression, so that the kernel which reads the matrix also decodes it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from hybrid.ir.base.dtypes import bool_, float32, int32
from hybrid.ir.base.sizes import Size
from hybrid.ir.kernel import expressions as ex
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.ops.packing import Integer, Packing


def unpacked(load: Callable[[Size], Expr], element: Size, packing: Packing, length: int) -> Expr:
    """`load` gives a word of the element's row."""

    def bits_at(word: Size, bit: Size) -> Expr:
        shift = ex.const(bit, int32) if isinstance(bit, int) else Expr("cast", int32, [ex.index(bit)])
        return _operated("shr", load(word), shift) if bit != 0 else load(word)

    def value_of(integer: Integer) -> Expr:
        code = None
        for field in reversed(integer.fields):
            part = _operated("and", bits_at(*packing.field_at(field, element)), (1 << field.bits) - 1)
            code = part if code is None else _operated("or", _operated("shl", code, field.bits), part)
        assert code is not None
        if integer.table:
            code = _looked_up(integer.table, code)
        elif integer.signed:
            code = _operated("xor", code, integer.sign_bit)
        zero = integer.zero + integer.sign_bit
        return Expr("cast", float32, [_operated("sub", code, zero) if zero else code])

    def term(number: int) -> Expr:
        factor = Expr("bitcast", packing.factor, [bits_at(*packing.factor_at(number, element, length))])
        factor = factor if factor.dtype is float32 else Expr("cast", float32, [factor])
        return reduce(lambda a, b: _operated("mul", a, value_of(b)), packing.terms[number], factor)

    combine = "sub" if packing.subtracts else "add"
    return reduce(lambda a, b: _operated(combine, a, b), map(term, range(len(packing.terms))))


def _operated(op: str, a: Expr, b: Expr | int) -> Expr:
    return Expr(op, a.dtype, [a, b if isinstance(b, Expr) else ex.const(b, a.dtype)])


def _looked_up(table: Sequence[int], code: Expr) -> Expr:
    """Each bit of the code halves the table, so that it stays in registers."""
    if len(table) == 1:
        return ex.const(table[0], int32)
    half = len(table) // 2
    is_low = Expr("eq", bool_, [_operated("and", code, half), ex.const(0, int32)])
    return Expr("where", int32, [is_low, _looked_up(table[:half], code), _looked_up(table[half:], code)])
