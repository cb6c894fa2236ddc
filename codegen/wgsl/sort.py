"""Sorting by rank: each key counts those that go before it. That is quadratic, but stable and one dispatch."""

from __future__ import annotations

from hybrid.codegen.wgsl import scalars
from hybrid.codegen.wgsl.module import Module
from hybrid.codegen.wgsl.scalars import Value
from hybrid.codegen.wgsl.scope import Scope
from hybrid.ir.dtypes import int64
from hybrid.ir.expressions import Expr
from hybrid.ir.kernel import Sort, extent
from hybrid.ir.sizes import ceildiv

_THREADS = 128


def emit_sort(module: Module, anchor: Sort) -> None:
    outer, length, points = Scope(module), extent(anchor.along), extent(*anchor.axes, anchor.along)

    def key_at(scope: Scope) -> str:
        key, dtype = scope.value(anchor.key), anchor.key.dtype
        if dtype.is_floating_point:
            key = scalars.call("rank_f32", key)
        elif not dtype.is_integer:
            key = scalars.cast(key, dtype, int64)
        return module.let("key", key.widened())

    with outer.entry("sort by rank", ceildiv(points, _THREADS), _THREADS):
        point = module.let("point", f"group * {_THREADS} + thread")
        module.line(f"if {point} >= {outer.size(points)} {{ return; }}")
        row, position = (module.let("at", text) for text in outer.split(point, outer.size(length)))
        scope = outer.at_flat(anchor.axes, row)
        own, counts = key_at(scope.at({anchor.along: position})), module.var("counts", "vec4<i32>()")
        with module.loop("step", 0, outer.size(length), 4, ceildiv(length, 4)) as step:
            others = key_at(scope.at({anchor.along: step}, lanes=anchor.along))
            places = module.let("places", f"{step} + vec4(0, 1, 2, 3)")
            first, second = (own, others) if anchor.descending else (others, own)
            before = f"({first} < {second}) | (({others} == {own}) & ({places} < vec4({position})))"
            module.line(f"{counts} += vec4<i32>(({before}) & ({places} < vec4({outer.size(length)})));")
        ranked = scope.at({anchor.along: f"dot({counts}, vec4(1))"})
        ranked.define(Expr("product", int64), Value(f"i32({position})"))
        ranked.store(module.kernel.stores)
