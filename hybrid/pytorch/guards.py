"""What export assumed of the inputs' sizes, as conditions. Python's branches on sizes leave such guards.

PyTorch keeps them as Python source, which is read here and never run.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Mapping
from functools import reduce
from typing import Any

from hybrid.ir.base.errors import UnsupportedError
from hybrid.ir.base.sizes import Shape
from hybrid.pytorch.sizes import NUMBERS, require

_OPERATORS = {
    "Add": "add", "Sub": "sub", "Mult": "mul", "FloorDiv": "floordiv", "Mod": "mod", "Div": "truediv", "USub": "neg",
    "Eq": "eq", "NotEq": "ne", "Lt": "lt", "LtE": "le", "Gt": "gt", "GtE": "ge", "And": "and_", "Or": "or_",
    "Not": "sym_not", "Pow": "pow",
}  # fmt: skip
_CALLS = {"max": "sym_max", "min": "sym_min", "float": "sym_float", "int": "sym_int", "sqrt": "_sym_sqrt"}
_LONGEST, _HIGHEST_POWER = 20_000, 8
_AXIS = re.compile(r"L\['tensors'\]\[\d+\]\.size\(\)\[\d+\]")  # of a module's input


def require_guard(code: str, shapes: Mapping[str, Shape]) -> None:
    """`shapes` has each input's, by the expression that the guard has for it."""
    try:
        test = _value(ast.parse(code if len(code) <= _LONGEST else "", mode="eval").body, shapes)
    except (SyntaxError, LookupError, TypeError, ValueError, ArithmeticError, RecursionError):
        raise UnsupportedError(f"the exported program has a guard that is not supported: {code[:200]}") from None
    sizes = re.sub(r"(L\[.*?)\.size\(\)\[(\d+)\]", lambda found: str(_shape(found[1], shapes)[int(found[2])]), code)
    require(test, f"the model was exported for sizes with {sizes}")


def open_to_ones(code: str) -> str:
    """Of a guard such as `n % (batch*n) != 0`, which PyTorch's views leave behind, only the part `n > 0`.

    The rest says that `batch` is at least 2. Only for a module can `SmallSizes` show that this does not matter.
    """
    match ast.parse(code, mode="eval").body:
        case (
            ast.Compare(ast.BinOp(small, ast.Mod(), large), [ast.NotEq()], [ast.Constant(0)])
            | ast.Compare(small, [ast.Lt()], [large])
            | ast.Compare(large, [ast.Gt()], [small])
        ):
            part, whole = _factors(small), _factors(large)
        case ast.Compare(left, [ast.NotEq()], [right]):
            part, whole = sorted((_factors(left), _factors(right)), key=Counter.total)
        case _:
            return code
    if not (part < whole and all(map(_AXIS.fullmatch, whole - part))):
        return code
    return " and ".join(f"({factor}) > 0" for factor in part)


def _factors(tree: ast.expr) -> Counter[str]:
    if isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Mult):
        return _factors(tree.left) + _factors(tree.right)
    return Counter([ast.unparse(tree)])


def _shape(source: str, shapes: Mapping[str, Shape]) -> Shape:
    """`L['args'][0]` is the input `args_0`, and `L['kwargs']['mask']` is `mask`."""
    if found := re.fullmatch(r"L\['flat_args'\]\[(\d+)\]", source):
        return list(shapes.values())[int(found[1])]
    spellings = (source, re.sub(r"^L\['(\w+)'\]\[(\d+)\]", r"L['\1_\2']", source), re.sub(r"^L\['\w+'\]", "L", source))
    return shapes[next((each for each in spellings if each in shapes), source)]


def _value(tree: ast.expr, shapes: Mapping[str, Shape]) -> Any:
    def applied(op: ast.AST, *operands: ast.expr) -> Any:
        function, values = NUMBERS[_OPERATORS[type(op).__name__]], [_value(each, shapes) for each in operands]
        if isinstance(op, ast.Pow) and abs(values[1]) > _HIGHEST_POWER:
            raise ValueError
        return reduce(function, values) if len(values) > 1 else function(*values)

    match tree:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Subscript(ast.Call(ast.Attribute(source, "size"), []), ast.Constant(int(axis))):
            return _shape(ast.unparse(source), shapes)[axis]
        case ast.BinOp(left, op, right):
            return applied(op, left, right)
        case ast.UnaryOp(op, operand):
            return applied(op, operand)
        case ast.BoolOp(op, operands):
            return applied(op, *operands)
        case ast.Compare(left, ops, others):
            return reduce(NUMBERS["and_"], map(applied, ops, [left, *others], others))
        case ast.IfExp(test, then, otherwise):
            return NUMBERS["sym_ite"](*(_value(each, shapes) for each in (test, then, otherwise)))
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), operands, []) if name != "pow":
            return NUMBERS[_CALLS.get(name, name)](*(_value(each, shapes) for each in operands))
    raise ValueError
