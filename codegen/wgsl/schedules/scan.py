"""Running sums: each member of a team sums its stretch, learns what came before it, and goes over it again."""

from __future__ import annotations

from hybrid.codegen.wgsl.language import scalars
from hybrid.codegen.wgsl.language.module import MAX_THREADS, Module
from hybrid.codegen.wgsl.language.scalars import Value
from hybrid.codegen.wgsl.language.scope import Scope, power_of_two_within
from hybrid.ir.base.sizes import ceildiv
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Scan, extent

_SHORTEST_STRETCH = 16


def emit_scan(module: Module, anchor: Scan) -> None:
    outer, dtype, length, rows = Scope(module), anchor.term.dtype, extent(anchor.along), extent(*anchor.axes)
    team = power_of_two_within(length // _SHORTEST_STRETCH, MAX_THREADS)
    stretch, per_group = ceildiv(length, team), MAX_THREADS // team

    def add(total: Value, term: Value) -> None:
        module.assign(total.text, scalars.operate("add", dtype, [total, term]).text)

    with outer.entry(f"scan by teams of {team}", ceildiv(rows, per_group), MAX_THREADS):
        number, member = (module.let("at", text) for text in outer.split("thread", str(team)))
        row = module.let("row", f"group * {per_group} + {number}")
        scope = outer.at_flat(anchor.axes, row)
        start = module.let("start", f"{member} * ({outer.size(stretch)})")
        end = f"min({start} + {outer.size(stretch)}, {outer.size(length)})"
        stop = module.let("stop", f"select(0, {end}, {row} < {outer.size(rows)})")
        total = Value(module.var("total", scalars.literal(0, dtype).text))
        if team > 1:
            sums = module.shared("sums", scalars.type_name(dtype, False), MAX_THREADS)
            with module.loop("step", start, stop, 1, stretch) as step:
                add(total, scope.at({anchor.along: step}).value(anchor.term))
            module.line(sums.write("thread", total.text))
            module.barrier()
            module.assign(total.text, scalars.literal(0, dtype).text)
            with module.loop("earlier", f"thread - {member}", "thread", 1, team) as earlier:
                add(total, Value(sums.read(earlier)))
        with module.loop("step", start, stop, 1, stretch) as step:
            point = scope.at({anchor.along: step})
            add(total, point.value(anchor.term))
            point.define(Expr("product", dtype), total)
            point.store(module.kernel.stores)
