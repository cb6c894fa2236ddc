"""Attention in one pass: a team takes four queries over the keys a tile at a time, with a running softmax."""

from __future__ import annotations

from hybrid.codegen.wgsl import blocks, scalars
from hybrid.codegen.wgsl.blocks import block_named
from hybrid.codegen.wgsl.loops import power_of_two_below
from hybrid.codegen.wgsl.module import Module
from hybrid.codegen.wgsl.scalars import Value
from hybrid.codegen.wgsl.scope import Scope
from hybrid.codegen.wgsl.writer import plus
from hybrid.ir.dtypes import float32
from hybrid.ir.expressions import Expr
from hybrid.ir.kernel import Attention, extent
from hybrid.ir.sizes import Atom, ceildiv

_THREADS = 64
_MAX_TEAM = 16
_MAX_COLUMN_QUADS = 2  # for each member; wider values are shared among workgroups, which each compute the scores
_PRODUCT = Expr("product", float32)


def emit_attention(module: Module, anchor: Attention) -> None:
    """Each member scores four positions of the tile, then mixes the whole tile's values for its own columns."""
    _declare_functions(module, anchor)
    scope, column_quads = Scope(module), ceildiv(extent(anchor.column), 4)
    wanted = column_quads if isinstance(column_quads, int) else _MAX_TEAM
    team = min(max(power_of_two_below(2 * wanted - 1), 4), _MAX_TEAM)
    owned = max(min(-(-wanted // team), _MAX_COLUMN_QUADS), 1)
    row_tiles, column_tiles = ceildiv(extent(anchor.row), 4 * _THREADS // team), ceildiv(column_quads, team * owned)
    positions, depth = extent(anchor.position), extent(anchor.depth)
    peaks = module.shared("peaks", "vec4<f32>", _THREADS)
    weights = module.shared("weights", "vec4<f32>", 4 * _THREADS)
    with scope.entry(f"attention by teams of {team}", extent(*anchor.batch) * row_tiles * column_tiles, _THREADS):
        rest, row_tile = scope.split("group", scope.size(row_tiles))
        batch, column_tile = scope.split(rest, scope.size(column_tiles))
        module.line(f"let batch = {batch};")
        module.line(f"let member = thread & {team - 1};")
        module.line("let leader = thread - member;")
        module.line(f"let row = 4 * ({row_tile} * {_THREADS // team} + thread / {team});")
        columns = [
            module.let("column", f"4 * (({column_tile} * {owned} + {n}) * {team} + member)") for n in range(owned)
        ]
        # The lanes of `peak` and `mass` are the team's four rows.
        module.line("var peak = vec4(-infinity());")
        module.line("var mass = vec4<f32>();")
        mixes = [blocks.zero_block(module, "mix", float32) for _ in columns]
        with module.loop("tile", 0, scope.size(positions), 4 * team, ceildiv(positions, 4 * team)) as tile:
            module.line(f"let position = {tile} + 4 * member;")
            products = blocks.zero_block(module, "product", float32)
            with module.loop("depth", 0, scope.size(depth), 4, ceildiv(depth, 4)) as at:
                queries = block_named(module.let("queries", f"query(batch, row, {at})"))
                keys = block_named(module.let("keys", f"key(batch, {at}, position)"))
                blocks.multiply_into(module, float32, products, queries, keys)
            scores = [
                module.let("scores", f"score(batch, {plus('row', line)}, position, {product.text})")
                for line, product in enumerate(products)
            ]
            largest = [f"max(max({each}.x, {each}.y), max({each}.z, {each}.w))" for each in scores]
            module.assign(f"{peaks}[thread]", f"vec4({', '.join(largest)})")
            module.barrier()
            module.line("let before = peak;")
            for member in range(team):
                module.assign("peak", f"max(peak, {peaks}[{plus('leader', member)}])")
            # While all of a row is masked, its weights are 0 rather than the NaN of inf - inf.
            module.line("let shift = select(peak, vec4<f32>(), peak == vec4(-infinity()));")
            module.line("let fade = exp(before - shift);")
            lines = [module.let("weight", f"exp_f32_x4({score} - shift[{n}])") for n, score in enumerate(scores)]
            module.assign("mass", f"mass * fade + vec4({', '.join(f'dot({line}, vec4(1.0))' for line in lines)})")
            for number, line in enumerate(lines):
                module.assign(f"{weights}[{plus('thread', number * _THREADS)}]", line)
                for mix in mixes:
                    module.line(f"{mix[number].text} *= fade[{number}];")
            module.barrier()
            count = f"min({team}, ({scope.size(positions + 3)} - {tile}) / 4)"
            with module.loop("source", 0, module.let("count", count), 1, team) as source:
                places = [f"{weights}[{plus('leader', source, line * _THREADS)}]" for line in range(4)]
                shares = [Value(module.let("share", place), True) for place in places]
                for mix, column in zip(mixes, columns, strict=True):
                    values = block_named(module.let("values", f"value(batch, {tile} + 4 * {source}, {column})"))
                    blocks.multiply_into(module, float32, mix, shares, values)
        module.assign(f"{peaks}[thread]", "mass")
        module.barrier()
        module.assign("mass", " + ".join(f"{peaks}[{plus('leader', member)}]" for member in range(team)))
        for mix, column in zip(mixes, columns, strict=True):
            for number, total in enumerate(mix):
                module.line(f"finish(batch, {plus('row', number)}, {column}, {total.text}, mass[{number}]);")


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
