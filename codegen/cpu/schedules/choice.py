"""Which schedule a kernel gets."""

from __future__ import annotations

from hybrid.codegen.cpu.schedules.attention import AttentionSchedule
from hybrid.codegen.cpu.schedules.bands import BandSchedule
from hybrid.codegen.cpu.schedules.blocks import BlockSchedule, coded_in_blocks
from hybrid.codegen.cpu.schedules.contraction import ContractionSchedule
from hybrid.codegen.cpu.schedules.decoding import DecodingSchedule, coded_loads
from hybrid.codegen.cpu.schedules.depthwise import DepthwiseSchedule, window_of
from hybrid.codegen.cpu.schedules.filter_gradient import FilterGradientSchedule
from hybrid.codegen.cpu.schedules.forests import ForestSchedule
from hybrid.codegen.cpu.schedules.integer import IntegerSchedule, lacks_byte_products
from hybrid.codegen.cpu.schedules.integer_depthwise import IntegerDepthwiseSchedule, is_depthwise_in_bytes
from hybrid.codegen.cpu.schedules.integer_winograd import IntegerWinogradSchedule, gains_by_transforming
from hybrid.codegen.cpu.schedules.live_products import LiveProductSchedule, is_live_product
from hybrid.codegen.cpu.schedules.live_winograd import LiveWinogradSchedule, live_side
from hybrid.codegen.cpu.schedules.loops import LoopsSchedule
from hybrid.codegen.cpu.schedules.paged_attention import JoinSchedule, RecallSchedule, RememberSchedule
from hybrid.codegen.cpu.schedules.panel_products import LookupSchedule, PanelProductSchedule, SlicingSchedule
from hybrid.codegen.cpu.schedules.schedule import Schedule
from hybrid.codegen.cpu.schedules.sequential import ScanSchedule, ScatterSchedule
from hybrid.codegen.cpu.schedules.small_groups import SmallGroupsSchedule, crossed_weights
from hybrid.codegen.cpu.schedules.sorting import SortSchedule
from hybrid.codegen.cpu.schedules.transposes import TransposeSchedule, crossed_axes
from hybrid.codegen.cpu.schedules.winograd import WinogradSchedule, best_side
from hybrid.codegen.cpu.targets import Target
from hybrid.ir.kernel import kernels as k

_SCHEDULES: dict[type, type[Schedule]] = {
    k.Loops: LoopsSchedule,
    k.Contraction: ContractionSchedule,
    k.Attention: AttentionSchedule,
    k.Scan: ScanSchedule,
    k.Sort: SortSchedule,
    k.Scatter: ScatterSchedule,
    k.Forest: ForestSchedule,
    k.Band: BandSchedule,
}
_ROUTINES: dict[str, type[Schedule]] = {
    "slice_rows": SlicingSchedule,
    "panel_product": PanelProductSchedule,
    "panel_lookup": LookupSchedule,
    "remember": RememberSchedule,
    "recall": RecallSchedule,
    "join_parts": JoinSchedule,
    "filter_gradient": FilterGradientSchedule,
}


def schedule_for(kernel: k.Kernel, target: Target, threads: int) -> Schedule:
    if isinstance(kernel.anchor, k.Routine):
        return _ROUTINES[kernel.anchor.op](kernel, target)
    if is_depthwise_in_bytes(kernel):
        return IntegerDepthwiseSchedule(kernel, target)
    if lacks_byte_products(kernel, target):
        return (IntegerWinogradSchedule if gains_by_transforming(kernel, target) else IntegerSchedule)(kernel, target)
    if crossed := crossed_weights(kernel, target):
        return SmallGroupsSchedule(kernel, target, crossed)
    if side := best_side(kernel, target, threads):
        return WinogradSchedule(kernel, target, side, threads)
    if side := live_side(kernel, target):
        return LiveWinogradSchedule(kernel, target, side)
    if loads := coded_loads(kernel):
        coded = coded_in_blocks(kernel, loads)
        return BlockSchedule(kernel, target, loads, coded) if coded else DecodingSchedule(kernel, target, loads)
    if window := window_of(kernel):
        return DepthwiseSchedule(kernel, target, window)
    if is_live_product(kernel, target):
        return LiveProductSchedule(kernel, target)
    if axes := crossed_axes(kernel, target):
        return TransposeSchedule(kernel, target, *axes)
    return _SCHEDULES[type(kernel.anchor)](kernel, target)
