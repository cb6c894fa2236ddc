"""Pointwise work that reads along one loop and writes along another: tiles turn in workgroup memory."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.codegen.wgsl.language.module import MAX_THREADS, Module
from hybrid.codegen.wgsl.language.scalars import Value, type_name
from hybrid.codegen.wgsl.language.scope import Scope
from hybrid.ir.base.sizes import Atom, ceildiv, stride_of
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Kernel, Loops, extent

_TILE = 32
_PITCH = _TILE + 1  # so that a tile's column spreads over all memory banks
_MAX_STAGED = 3


class Turn(NamedTuple):
    """`loads` are contiguous along `read_along`, but the stores along the last loop."""

    read_along: Atom
    loads: list[Expr]


def find_turn(kernel: Kernel, loops: Loops) -> Turn | None:
    def is_long(variable: Atom) -> bool:
        return not isinstance(length := extent(variable), int) or length >= _TILE // 2

    if any(expr.op == "reduce" for expr in kernel.expressions) or len(loops.axes) < 2 or not is_long(loops.axes[-1]):
        return None
    loads = [expr for expr in kernel.expressions if expr.op == "load" and not expr.lookups]
    strided = [load for load in loads if stride_of(load.offset, loops.axes[-1]) not in (0, 1)]
    for variable in filter(is_long, loops.axes[:-1]):
        if turned := [load for load in strided if stride_of(load.offset, variable) == 1]:
            return Turn(variable, turned[:_MAX_STAGED])
    return None


def emit_transpose(module: Module, loops: Loops, turn: Turn) -> None:
    outer, read, write = Scope(module), turn.read_along, loops.axes[-1]
    others = [variable for variable in loops.axes[:-1] if variable is not read]
    read_tiles, write_tiles = ceildiv(extent(read), _TILE), ceildiv(extent(write), _TILE)
    tiles = {load: module.shared("tile", type_name(load.dtype, False), _TILE * _PITCH) for load in turn.loads}
    with outer.entry("tiled transpose", extent(*others) * read_tiles * write_tiles, MAX_THREADS):
        rest, write_tile = outer.split("group", outer.size(write_tiles))
        rest, read_tile = outer.split(rest, outer.size(read_tiles))
        scope = outer.at_flat(others, rest)
        first_line, across = (module.let("at", text) for text in outer.split("thread", str(_TILE)))

        def point(along_read: str, along_write: str) -> tuple[Scope, str]:
            values = {
                read: module.let("read", f"{read_tile} * {_TILE} + {along_read}"),
                write: module.let("write", f"{write_tile} * {_TILE} + {along_write}"),
            }
            return scope.at(values), " && ".join(f"{at} < {scope.size(extent(v))}" for v, at in values.items())

        lines_at_once = MAX_THREADS // _TILE
        with module.loop("line", first_line, str(_TILE), lines_at_once, _TILE // lines_at_once) as line:
            inner, exists = point(across, line)
            with module.when(exists):
                for load, tile in tiles.items():
                    module.line(tile.write(f"{line} * {_PITCH} + {across}", inner.value(load).text))
        module.barrier()
        with module.loop("line", first_line, str(_TILE), lines_at_once, _TILE // lines_at_once) as line:
            inner, exists = point(line, across)
            with module.when(exists):
                for load, tile in tiles.items():
                    inner.define(load, Value(module.let("v", tile.read(f"{across} * {_PITCH} + {line}"))))
                inner.store(module.kernel.stores)
