"""Scatter. Each place has one owner, which applies the updates that fall on it, in order.

So sums of floats come out the same on every run, and of equal indices the last wins. Where the order cannot show,
all updates apply at once, through atomics.
"""

from __future__ import annotations

from hybrid.codegen.wgsl.language import scalars
from hybrid.codegen.wgsl.language.module import MAX_THREADS, ROUND, Module
from hybrid.codegen.wgsl.language.scalars import Value
from hybrid.codegen.wgsl.language.scope import Scope, power_of_two_within
from hybrid.codegen.wgsl.language.storage import ATOMICS
from hybrid.ir.base import sizes
from hybrid.ir.base.dtypes import int32, int64
from hybrid.ir.kernel.kernels import Scatter, extent

_THREADS = 64
_UPDATES_PER_ROUND = 1 << 14  # keeps each dispatch short


def emit_scatter(module: Module, anchor: Scatter) -> None:
    update = module.kernel.stores[0].value
    # Terms of both signs could overflow in one order and not in another.
    commutes = anchor.combine in ATOMICS and (anchor.combine != "add" or update.op == "const")
    if commutes and update.dtype in (int32, int64):
        _emit_at_once(module, anchor)
    else:
        _emit_in_order(module, anchor)


def _emit_at_once(module: Module, anchor: Scatter) -> None:
    outer, loops = Scope(module), (*anchor.ordered, *anchor.axes)
    ((slot, offset, update),) = module.kernel.stores
    with outer.entry("scatter by atomics", sizes.ceildiv(extent(*loops), MAX_THREADS), MAX_THREADS):
        number = module.let("number", f"group * {MAX_THREADS} + thread")
        module.line(f"if {number} >= {outer.size(extent(*loops))} {{ return; }}")
        scope = outer.at_flat(loops, number)
        with module.when(scope.value(anchor.valid).text):
            value = scope.value(update)
            before = Value(module.let("v", module.slots[slot].exchange(anchor.combine, scope.size(offset), value.text)))
            if anchor.combine == "add":  # again, to report an overflow
                module.let("v", scalars.operate("add", update.dtype, [before, value]).text)


def _emit_in_order(module: Module, anchor: Scatter) -> None:
    outer, points, updates = Scope(module), extent(*anchor.axes), extent(*anchor.ordered)
    ((slot, offset, update),) = module.kernel.stores
    spare = module.target.busy_threads // max(points, 1) if isinstance(points, int) else 8
    owners = power_of_two_within(updates // 4, min(spare, 1024))
    module.rounds = sizes.ceildiv(updates, _UPDATES_PER_ROUND)
    first = 0 if module.rounds == 1 else sizes.dim(ROUND) * _UPDATES_PER_ROUND
    with outer.entry(f"scatter by {owners} owners", sizes.ceildiv(points * owners, _THREADS), _THREADS):
        number = module.let("number", f"group * {_THREADS} + thread")
        module.line(f"if {number} >= {outer.size(points * owners)} {{ return; }}")
        owner, point = (module.let("at", text) for text in outer.split(number, outer.size(points)))
        scope = outer.at_flat(anchor.axes, point)
        stop = module.let("stop", outer.size(sizes.minimum(first + _UPDATES_PER_ROUND, updates)))
        with module.loop("step", outer.size(first), stop, 1, _UPDATES_PER_ROUND) as step:
            inner = scope.at_flat(anchor.ordered, step)
            valid = inner.value(anchor.valid).text
            with module.when(valid, f"({inner.size(anchor.valid.guard[0])} & {owners - 1}) == {owner}"):
                inner = inner.at({})
                place, value = module.let("place", inner.size(offset)), inner.value(update)
                if anchor.combine != "set":
                    present = Value(module.let("v", module.slots[slot].load(place, wide=False)))
                    value = scalars.operate(anchor.combine, update.dtype, [present, value])
                module.line(module.slots[slot].store(place, value.text, wide=False))
