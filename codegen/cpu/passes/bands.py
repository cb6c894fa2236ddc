"""Joins neighbouring convolutions into bands, so that what passes between them stays in one core's cache.

A band runs all of its kernels for a few lines of an image before it goes on. Lines that two strips both read are
computed twice, so a band needs strips that are tall beside their overlap.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from hybrid.codegen.cpu.schedules.bands import image_loops
from hybrid.ir.base import sizes
from hybrid.ir.base.sizes import Size, of_atom
from hybrid.ir.graph.nodes import Node
from hybrid.ir.kernel.kernels import Band, Kernel, Stage, extent
from hybrid.ir.plan.steps import Entry, Plan, Step, buffers_of, entries

_LEAST_IMAGE_BYTES = 512 << 10  # a smaller image stays in the cache anyway
_MOST_WEIGHT_BYTES = 128 << 10  # each strip reads them all
_LEAST_LINES = 7  # for each thread
_MOST_STAGES = 3


def with_bands(plan: Plan, threads: int) -> Plan:
    """The same plan, with each such run of steps as one."""
    uses = Counter((*plan.inputs, *plan.outputs, *(b for entry in entries(plan.schedule) for b in buffers_of(entry))))
    runs: list[list[Entry]] = []
    for entry in plan.schedule:
        if runs and _continues(runs[-1], entry, uses, threads):
            runs[-1].append(entry)
        else:
            runs.append([entry])
    if len(runs) == len(plan.schedule):
        return plan
    bands = (_joined([each for each in run if isinstance(each, Step)]) if len(run) > 1 else run[0] for run in runs)
    return replace(plan, schedule=tuple(bands))


def _layer(entry: Entry) -> Node | None:
    """The convolution of a step that can run line by line, and stores each point in its own place."""
    if not isinstance(entry, Step) or not (loops := image_loops(entry.kernel)):
        return None
    layers, extents = [node for node in entry.nodes if node.kind == "contraction"], tuple(map(extent, loops))
    in_order = sizes.flatten(list(map(of_atom, loops)), extents)
    weights = sum(buffer.length * buffer.dtype.itemsize for buffer in entry.kernel.buffers if buffer.constant)
    if len(layers) != 1 or layers[0].op != "conv" or layers[0].shape not in (extents, (1, *extents)):
        return None
    is_light = isinstance(weights, int) and weights <= _MOST_WEIGHT_BYTES
    stores = entry.kernel.stores
    return (
        layers[0] if is_light and len(layers[0].shape) == 4 and [each.offset for each in stores] == [in_order] else None
    )


def _continues(run: list[Entry], step: Entry, uses: Counter[Node], threads: int) -> bool:
    last = run[-1]
    if len(run) == _MOST_STAGES or not (layer := _layer(step)) or not (before := _layer(last)):
        return False
    assert isinstance(step, Step) and isinstance(last, Step)
    between, (_, height, width, channels) = layer.inputs[0], before.shape
    if last.written != [between] or uses[between] != 2 or between.shape != before.shape:
        return False
    slot = step.buffers.index(between)
    offsets = [offset for each, offset in step.kernel.loads if each == slot]
    *_, y, _, _ = image_loops(step.kernel)
    return (
        len(offsets) == 1
        and sizes.stride_of(offsets[0], y) == layer.attrs["strides"][0] * width * channels
        and sum(buffers_of(each).count(step.written[0]) for each in (*run, step)) == 1  # it is no update in place
        and _may_reach(height * width * channels * between.dtype.itemsize, _LEAST_IMAGE_BYTES)
        and _may_reach(layer.shape[1], _LEAST_LINES * threads)
    )


def _may_reach(size: Size, least: int) -> bool:
    return not isinstance(size, int) or size >= least


def _joined(steps: list[Step]) -> Step:
    inner = {step.written[0] for step in steps[:-1]}
    buffers: list[Node] = []
    types, stages = [], []
    for step in steps:
        slots: list[int | None] = []
        for node, buffer in zip(step.buffers, step.kernel.buffers, strict=True):
            slots.append(None if node in inner else len(buffers))
            if node not in inner:
                buffers.append(node)
                types.append(buffer)
        layer = _layer(step)
        assert layer is not None
        stride, (above, _), dilation = (layer.attrs[name][0] for name in ("strides", "pads", "dilations"))
        reach = (layer.inputs[1].shape[0] - 1) * dilation + 1
        stages.append(Stage(step.kernel, tuple(slots), layer.shape, stride, above, reach))
    nodes = tuple(dict.fromkeys(node for step in steps for node in step.nodes))
    return Step(Kernel(Band(tuple(stages)), (), tuple(types)), tuple(buffers), nodes, steps[-1].reasons)
