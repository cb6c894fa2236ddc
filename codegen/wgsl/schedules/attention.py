"""Attention in one pass: a team takes four queries over the keys a tile at a time, with a running softmax."""

from __future__ import annotations

from typing import NamedTuple

from hybrid.codegen.wgsl.language import scalars
from hybrid.codegen.wgsl.language.module import Module, SharedArray
from hybrid.codegen.wgsl.language.scalars import Value
from hybrid.codegen.wgsl.language.scope import Scope, power_of_two_within
from hybrid.codegen.wgsl.language.writer import plus, times
from hybrid.codegen.wgsl.schedules import blocks
from hybrid.codegen.wgsl.schedules.blocks import Block, block_named
from hybrid.codegen.wgsl.schedules.grid import Grid
from hybrid.ir.base.dtypes import float32
from hybrid.ir.base.sizes import Atom, ceildiv
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Attention, extent

_THREADS = 64
_MAX_ACROSS = 16
_MAX_OWNED = 2  # wider values are shared among workgroups, which each compute the scores
_PRODUCT = Expr("product", float32)


class _Team(NamedTuple):
    """To score, each of `size` members takes four positions of a tile. To mix the values, they stand `across` in a
    row, each with `owned` quads of columns, and these rows take the tile's positions in turn.
    """

    size: int
    across: int
    owned: int

    @property
    def layers(self) -> int:
        return self.size // self.across


def _team(anchor: Attention, busy_threads: int) -> _Team:
    column_quads = ceildiv(extent(anchor.column), 4)
    across = power_of_two_within(2 * column_quads - 1, _MAX_ACROSS)
    size = power_of_two_within(2 * ceildiv(extent(anchor.position), 4) - 1, min(busy_threads // 16, 32))
    return _Team(max(size, across), across, power_of_two_within(ceildiv(column_quads, across), _MAX_OWNED))


def emit_attention(module: Module, anchor: Attention) -> None:
    _declare_functions(module, anchor)
    scope, team, positions = Scope(module), _team(anchor, module.target.busy_threads), extent(anchor.position)
    extents = extent(*anchor.batch), extent(anchor.row), extent(anchor.column)
    grid = Grid(*extents, 4, 4 * team.across * team.owned, _THREADS // team.size)
    row_values = module.shared("row_values", "vec4<f32>", _THREADS)
    lines = module.shared("lines", "vec4<f32>", 4 * _THREADS)
    with scope.entry(f"attention by teams of {team.size}", grid.workgroups, _THREADS):
        row, first_column, exists = grid.place(module, f"thread / {team.size}")
        module.line(f"let member = thread & {team.size - 1};")
        module.line("let leader = thread - member;")
        module.line(f"let row = {row};")
        layer, x = (module.let("at", text) for text in scope.split("member", str(team.across)))
        columns = [
            module.let("column", plus(first_column, times(x, 4), 4 * n * team.across)) for n in range(team.owned)
        ]
        # The lanes of `peak` and `mass` are the team's four rows.
        module.line("var peak = vec4(-infinity());")
        module.line("var mass = vec4<f32>();")
        mixes = [blocks.zero_block(module, "mix", float32) for _ in columns]
        with module.loop("tile", 0, scope.size(positions), 4 * team.size, ceildiv(positions, 4 * team.size)) as tile:
            scores = _scores(module, anchor, module.let("position", f"{tile} + 4 * member"))
            _share_block(module, lines, _weights(module, team, row_values, scores, mixes))
            count = module.let("count", f"min({team.size}, ({scope.size(positions + 3)} - {tile}) / 4)")
            with module.loop("source", layer, count, team.layers, team.across) as source:
                weights = _block_of(module, lines, plus("leader", source))
                for mix, column in zip(mixes, columns, strict=True):
                    values = block_named(module.let("values", f"value(batch, {tile} + 4 * {source}, {column})"))
                    blocks.multiply_into(module, float32, mix, weights, values)
        module.assign("mass", " + ".join(_from_each_member(module, team, row_values, "mass")))
        for mix, column in zip(mixes, columns, strict=True):
            _share_block(module, lines, mix)
            with module.when(exists), module.loop("line", layer, "4", team.layers, 4) as line:
                first = module.let("first", f"{line} * {_THREADS} + leader + {x}")
                total = " + ".join(lines.read(plus(first, n * team.across)) for n in range(team.layers))
                module.line(f"finish(batch, row + {line}, {column}, {total}, mass[{line}]);")
            module.barrier()


def _scores(module: Module, anchor: Attention, position: str) -> list[str]:
    """For each of the four rows, the scores of four positions."""
    products, depth = blocks.zero_block(module, "product", float32), extent(anchor.depth)
    with module.loop("depth", 0, Scope(module).size(depth), 4, ceildiv(depth, 4)) as at:
        queries = block_named(module.let("queries", f"query(batch, row, {at})"))
        keys = block_named(module.let("keys", f"key(batch, {at}, {position})"))
        blocks.multiply_into(module, float32, products, queries, keys)
    calls = (f"score(batch, {plus('row', n)}, {position}, {product.text})" for n, product in enumerate(products))
    return [module.let("scores", call) for call in calls]


def _weights(module: Module, team: _Team, row_values: SharedArray, scores: list[str], mixes: list[Block]) -> Block:
    """The softmax's numerators. Where the tile raises a row's peak, what was summed before fades to match."""
    largest = ", ".join(f"max(max({each}.x, {each}.y), max({each}.z, {each}.w))" for each in scores)
    module.line("let before = peak;")
    for other in _from_each_member(module, team, row_values, f"vec4({largest})"):
        module.assign("peak", f"max(peak, {other})")
    # While all of a row is masked, its weights are 0 rather than the NaN of inf - inf.
    module.line("let shift = select(peak, vec4<f32>(), peak == vec4(-infinity()));")
    module.line("let fade = exp(before - shift);")
    weights = [module.let("weight", f"exp_f32_x4({score} - shift[{n}])") for n, score in enumerate(scores)]
    module.assign("mass", f"mass * fade + vec4({', '.join(f'dot({each}, vec4(1.0))' for each in weights)})")
    for mix in mixes:
        for number, line in enumerate(mix):
            module.line(f"{line.text} *= fade[{number}];")
    return [Value(each, True) for each in weights]


def _from_each_member(module: Module, team: _Team, array: SharedArray, own: str) -> list[str]:
    module.line(array.write("thread", own))
    module.barrier()
    return [array.read(plus("leader", member)) for member in range(team.size)]


def _share_block(module: Module, lines: SharedArray, block: Block) -> None:
    for number, line in enumerate(block):
        module.line(lines.write(plus("thread", number * _THREADS), line.text))
    module.barrier()


def _block_of(module: Module, lines: SharedArray, thread: str) -> Block:
    return [Value(module.let("line", lines.read(plus(thread, number * _THREADS))), True) for number in range(4)]


def _declare_functions(module: Module, anchor: Attention) -> None:
    row, position, depth, column = anchor.row, anchor.position, anchor.depth, anchor.column
    size, block = Scope(module).size, blocks.block_type(float32)

    def in_batch() -> Scope:
        return Scope(module).at_flat(anchor.batch, "batch")

    def inside(variable: Atom, name: str) -> tuple[Atom, str]:
        """Invocations beyond the extent repeat its last quad."""
        return variable, module.let(name, f"min({name}, {size((extent(variable) - 1) // 4 * 4)})")

    with module.function("fn finish(batch: i32, row: i32, column: i32, mixed: vec4<f32>, mass: f32)"):  # noqa: SIM117
        with module.when(f"row < {size(extent(row))}", f"column < {size(extent(column))}"):
            undefined = "0.0" if anchor.zero_nan_rows else f"select(0.0, not_a_number(), {size(extent(position))} > 0)"
            product = module.let("product", f"select(mixed / mass, vec4({undefined}), is_nan(mass) || mass == 0.0)")
            scope = in_batch().at({row: "row", column: "column"}, lanes=column)
            scope.define(_PRODUCT, Value(product, True))
            scope.store(module.kernel.stores)
    with module.function(f"fn value(batch: i32, position: i32, column: i32) -> {block}"):
        scope = in_batch()
        values = blocks.read_block(scope, anchor.value, (position, "position"), inside(column, "column"))
        blocks.return_block(module, blocks.zero_lines_beyond(scope, float32, values, position, "position"))
    with module.function("fn score(batch: i32, row: i32, position: i32, product: vec4<f32>) -> vec4<f32>"):
        scope = in_batch().at(
            dict([(row, f"min(row, {size(extent(row) - 1)})"), inside(position, "position")]), position
        )
        scope.define(_PRODUCT, Value("product", True))
        within = Value(f"vec4(position) + vec4(0, 1, 2, 3) < vec4({size(extent(position))})", True)
        module.line(f"return {scalars.select(within, scope.value(anchor.score), Value('-infinity()')).text};")
    with module.function(f"fn key(batch: i32, depth: i32, position: i32) -> {block}"):
        scope = in_batch()
        keys = blocks.read_block(scope, anchor.key, (depth, "depth"), inside(position, "position"))
        blocks.return_block(module, blocks.zero_lines_beyond(scope, float32, keys, depth, "depth"))
    with module.function(f"fn query(batch: i32, row: i32, depth: i32) -> {block}"):
        scope = in_batch()
        queries = blocks.read_block(scope, anchor.query, inside(row, "row"), (depth, "depth"))
        blocks.return_block(module, blocks.zero_lanes_beyond(scope, float32, queries, depth, "depth"))
