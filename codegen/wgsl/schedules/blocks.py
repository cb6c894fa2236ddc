"""The register blocks that matmul, convolution and attention multiply: up to four vectors of four lanes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from hybrid.codegen.wgsl.language import scalars
from hybrid.codegen.wgsl.language.module import Module
from hybrid.codegen.wgsl.language.scalars import Value
from hybrid.codegen.wgsl.language.scope import Lanes, Scope
from hybrid.codegen.wgsl.language.writer import plus
from hybrid.ir.base.dtypes import DType
from hybrid.ir.base.sizes import Atom
from hybrid.ir.kernel.expressions import Expr, subexpressions
from hybrid.ir.kernel.kernels import extent

Block: TypeAlias = list[Value]


def block_type(dtype: DType, height: int = 4) -> str:
    return f"array<{scalars.type_name(dtype, True)}, {height}>"


def block_named(name: str, height: int = 4) -> Block:
    return [Value(f"{name}[{line}]", True) for line in range(height)]


def zero_block(module: Module, hint: str, dtype: DType, height: int = 4) -> Block:
    return [Value(module.var(hint, f"{scalars.type_name(dtype, True)}()"), True) for _ in range(height)]


def return_block(module: Module, block: Block) -> None:
    module.line(f"return array({', '.join(line.widened() for line in block)});")


def multiply_into(module: Module, dtype: DType, totals: Block, left: Block, right: Block) -> None:
    """`totals += left @ right`."""
    for total, line in zip(totals, left, strict=True):
        result = total
        for number in range(4):
            result = scalars.multiply_add(dtype, line.lane(number), right[number], result)
        module.assign(total.text, result.text)


def loads_at_once(expr: Expr, variable: Atom) -> bool:
    return all(Lanes(variable).load_at_once(each) for each in subexpressions([expr]) if each.op == "load")


def read_block(scope: Scope, expr: Expr, lines: tuple[Atom, str], lanes: tuple[Atom, str], height: int = 4) -> Block:
    """`expr` at `height` by four points, given each way's variable and its first value, which is inside its extent.

    If memory is contiguous along the lines instead, the block is read that way and turned in registers.
    """
    if height == 4 and loads_at_once(expr, lines[0]) and not loads_at_once(expr, lanes[0]):
        turned = read_block(scope, expr, lanes, lines)
        texts = (", ".join(each.lane(line).text for each in turned) for line in range(4))
        return [Value(scope.module.let("turned", f"vec4({text})"), True) for text in texts]
    spread = scope.at({lines[0]: lines[1]}, lanes=lines[0])
    first, *others = (spread.lane(line).at({lanes[0]: lanes[1]}, lanes=lanes[0]) for line in range(height))
    for part in _shared_by_lines(expr, lines[0]):
        for other in others:
            other.define(part, first.value(part))
    return [each.value(expr) for each in (first, *others)]


def _shared_by_lines(expr: Expr, variable: Atom) -> list[Expr]:
    """What a block needs only once, such as a word of codes and their scale. A driver cannot see that."""
    shared: dict[Expr, None] = {}
    for part in subexpressions([expr]):
        if all(each in shared for each in part.operands) and all(map(Lanes(variable).share, part.sizes)):
            shared[part] = None
    return [part for part in shared if variable in part.variables]


def zero_lanes_beyond(scope: Scope, dtype: DType, block: Block, variable: Atom, first: str) -> Block:
    """Points beyond the extent of a summed variable must add nothing."""
    if not Lanes(variable).ragged:
        return block
    test = f"vec4({first}) + vec4(0, 1, 2, 3) < vec4({scope.size(extent(variable))})"
    within = Value(scope.module.let("within", test), True)
    return [scalars.select(within, line, scalars.literal(0, dtype)) for line in block]


def zero_lines_beyond(scope: Scope, dtype: DType, block: Sequence[Value], variable: Atom, first: str) -> Block:
    if not Lanes(variable).ragged:
        return list(block)
    limit, zero = scope.size(extent(variable)), scalars.literal(0, dtype)
    return [scalars.select(Value(f"{plus(first, n)} < {limit}"), line, zero) for n, line in enumerate(block)]
