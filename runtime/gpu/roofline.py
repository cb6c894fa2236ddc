"""Measures the GPU's limits with two shaders: one that only multiplies and adds, and one that only reads."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from hybrid.runtime.base.profile import Roofline
from hybrid.runtime.gpu.device import Device
from hybrid.runtime.gpu.queue import Launch
from hybrid.runtime.gpu.timing import seconds_of

# As in the shaders.
_WORKGROUP_SIZE, _FLOPS_PER_INVOCATION, _BYTES_PER_INVOCATION = 256, 256 * 8 * 4 * 2, 16 * 16

_WORKING_SETS = (1 << 20, 1 << 23, 1 << 27)
_MAX_WORKGROUPS = 1 << 15
_ROUNDS, _ROUND_SECONDS = 3, 0.005


@cache
def measure(device: Device) -> Roofline:
    handle = device.handle
    with device.lock:
        shaders = handle.create_shader_module(code=files(__package__).joinpath("roofline.wgsl").read_text())
        data = handle.create_buffer(size=_WORKING_SETS[-1], usage="STORAGE")

        def invocations_per_second(entry_point: str, size: int, workgroups: int) -> float:
            """The grid grows until a dispatch is long enough to time."""
            pipeline = handle.create_compute_pipeline(
                layout="auto", compute={"module": shaders, "entry_point": entry_point}
            )
            entries = [{"binding": 0, "resource": {"buffer": data, "size": size}}]
            bind_group = handle.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)
            while True:
                seconds = seconds_of(device, [Launch(pipeline, bind_group, (workgroups, 1), False)] * _ROUNDS).min()
                if seconds > _ROUND_SECONDS or 2 * workgroups > _MAX_WORKGROUPS:
                    return float(workgroups * _WORKGROUP_SIZE / seconds)
                workgroups *= 2

        peak = invocations_per_second("multiply", _WORKING_SETS[0], 16) * _FLOPS_PER_INVOCATION
        one_pass = {size: size // (_WORKGROUP_SIZE * _BYTES_PER_INVOCATION) for size in _WORKING_SETS}
        rates = [invocations_per_second("read", *each) * _BYTES_PER_INVOCATION for each in one_pass.items()]
        data.destroy()
    return Roofline({"float32": peak}, tuple(zip(_WORKING_SETS, rates, strict=True)))
