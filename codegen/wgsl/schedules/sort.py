"""Merge sort, in which each key finds its own place: n log² n steps, stable, and with no barriers.

In the first dispatch a key counts those of its short run that go before it. Each later dispatch merges pairs of runs:
a key keeps its rank in its own run, and adds how many of the other go before it, which a binary search finds.
"""

from __future__ import annotations

from hybrid.codegen.wgsl.language import scalars
from hybrid.codegen.wgsl.language.module import ROUND, Module
from hybrid.codegen.wgsl.language.scalars import Value
from hybrid.codegen.wgsl.language.scope import Scope
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import int32, int64, uint32
from hybrid.ir.base.sizes import Size, ceildiv
from hybrid.ir.kernel.expressions import Expr
from hybrid.ir.kernel.kernels import Buffer, Sort, extent

_THREADS = 128
_RUN = 128  # keys in each of the first runs
_MAX_MERGES = 23  # no tensor has more than 2**30 such keys


def merge_buffers(anchor: Sort) -> tuple[Buffer, ...]:
    """What the kernel needs after its own buffers: the runs' keys and positions, in two halves that take turns."""
    if sizes.nonnegative(_RUN - extent(anchor.along)):
        return ()
    length, unsigned = 2 * extent(*anchor.axes, anchor.along), scalars.type_name(anchor.key.dtype, False) == "u32"
    return Buffer(uint32 if unsigned else int32, length, False, True), Buffer(int32, length, False, True)


def _merges(length: Size) -> Size:
    return sum(sizes.minimum(sizes.maximum(length - 1, 0) // (_RUN << number), 1) for number in range(_MAX_MERGES))


def emit_sort(module: Module, anchor: Sort) -> None:
    outer, points = Scope(module), extent(*anchor.axes, anchor.along)
    with outer.entry("merge sort" if merge_buffers(anchor) else "sort by rank", ceildiv(points, _THREADS), _THREADS):
        point = module.let("point", f"group * {_THREADS} + thread")
        module.line(f"if {point} >= {outer.size(points)} {{ return; }}")
        row, place = (module.let("at", text) for text in outer.split(point, outer.size(extent(anchor.along))))
        scope = outer.at_flat(anchor.axes, row)
        if merge_buffers(anchor):
            _emit_round(scope, anchor, point, place)
        else:
            _finish(scope, anchor, _rank_in_run(scope, anchor, place)[1], place)


def _emit_round(scope: Scope, anchor: Sort, point: str, place: str) -> None:
    module, length = scope.module, extent(anchor.along)
    (keys, positions), half = module.slots[-2:], scope.size(extent(*anchor.axes, anchor.along))
    module.rounds = 1 + _merges(length)
    number = module.let("round", scope.size(sizes.dim(ROUND)))
    source, target = (module.let("row", f"{point} - {place} + (({number} + {n}) & 1) * ({half})") for n in (1, 0))
    key = module.var("key", f"{scalars.type_name(keys.buffer.dtype, False)}()")
    rank, position = module.var("rank", "0"), module.var("position", f"i32({place})")
    with module.when(f"{number} == 0"):
        for name, text in zip((key, rank), _rank_in_run(scope, anchor, place), strict=True):
            module.assign(name, text)
    with module.when(f"{number} > 0"):
        module.assign(key, keys.load(f"{source} + {place}", wide=False))
        module.assign(position, positions.load(f"{source} + {place}", wide=False))
        run = module.let("run", f"{_RUN // 2}i << u32({number})")
        other = module.let("other", f"({place} & -{run}) ^ {run}")
        low, high = module.var("low", other), module.var("high", f"min({other} + {run}, {scope.size(length)})")
        module.trips += 32
        with module.block(f"while {low} < {high}"):
            middle = module.let("middle", f"({low} + {high}) >> 1")
            rival = module.let("rival", keys.load(f"{source} + {middle}", wide=False))
            before = _goes_before(anchor, rival, key, middle, place)
            module.line(f"if {before} {{ {low} = {middle} + 1; }} else {{ {high} = {middle}; }}")
        module.assign(rank, f"({place} & ~{run}) + {low} - {other}")
    with module.block(f"if ({_RUN}i << u32({number})) >= {scope.size(length)}"):
        _finish(scope, anchor, rank, position)
    with module.block("else"):
        module.line(keys.store(f"{target} + {rank}", key, wide=False))
        module.line(positions.store(f"{target} + {rank}", position, wide=False))


def _rank_in_run(scope: Scope, anchor: Sort, place: str) -> tuple[str, str]:
    """The key at `place`, and where it goes once its run is sorted."""
    module, length = scope.module, scope.size(extent(anchor.along))
    own, counts = _keys(scope.at({anchor.along: place}), anchor), module.var("counts", "vec4<i32>()")
    start = module.let("start", f"{place} & -{_RUN}")
    with module.loop("step", start, f"min({start} + {_RUN}, {length})", 4, _RUN // 4) as step:
        others = _keys(scope.at({anchor.along: step}, lanes=anchor.along), anchor)
        places = module.let("places", f"{step} + vec4(0, 1, 2, 3)")
        before = _goes_before(anchor, others, own, places, f"vec4({place})")
        module.line(f"{counts} += vec4<i32>(({before}) & ({places} < vec4({length})));")
    return f"{own}.x", f"{start} + dot({counts}, vec4(1))"


def _keys(scope: Scope, anchor: Sort) -> str:
    """Four lanes of integers that sort as the keys do."""
    key, dtype = scope.value(anchor.key), anchor.key.dtype
    if dtype.is_floating_point:
        key = scalars.call("rank_f32", key)
    elif not dtype.is_integer:
        key = scalars.cast(key, dtype, int64)
    return scope.module.let("key", key.widened())


def _goes_before(anchor: Sort, key: str, other: str, place: str, other_place: str) -> str:
    first, second = (other, key) if anchor.descending else (key, other)
    return f"({first} < {second}) | (({key} == {other}) & ({place} < {other_place}))"


def _finish(scope: Scope, anchor: Sort, rank: str, position: str) -> None:
    ranked = scope.at({anchor.along: rank})
    ranked.define(Expr("product", int64), Value(f"i32({position})"))
    ranked.store(scope.module.kernel.stores)
