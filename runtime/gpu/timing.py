"""Times launches with the GPU's own clock."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from wgpu.backends.wgpu_native._api import libf

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import DeviceError
from hybrid.runtime.gpu.device import Device
from hybrid.runtime.gpu.queue import SPARE_STATUS, Launch, Region, encode_launches

_LAUNCHES_PER_QUERY_SET = 2048


def seconds_of(device: Device, launches: Sequence[Launch]) -> Array:
    """Runs the launches once, each in a pass of its own. Call this under the device's lock."""
    if "timestamp-query" not in device.adapter.features:
        raise DeviceError(f"{device.adapter.name} has no timestamp queries, which profiling needs")
    handle = device.handle
    ticks: list[Array] = [np.zeros(0)]
    device.queue.flush()
    for start in range(0, len(launches), _LAUNCHES_PER_QUERY_SET):
        part = launches[start : start + _LAUNCHES_PER_QUERY_SET]
        queries = handle.create_query_set(type="timestamp", count=2 * len(part))
        readings = handle.create_buffer(size=16 * len(part), usage="QUERY_RESOLVE|COPY_SRC")
        encoder = handle.create_command_encoder()
        for number, launch in enumerate(part):
            writes = {"beginning_of_pass_write_index": 2 * number, "end_of_pass_write_index": 2 * number + 1}
            compute = encoder.begin_compute_pass(timestamp_writes={"query_set": queries, **writes})
            encode_launches(compute, [launch], SPARE_STATUS)
            compute.end()
        encoder.resolve_query_set(queries, 0, 2 * len(part), readings, 0)
        handle.queue.submit([encoder.finish()])
        stamps = device.queue.read([Region(readings, readings.size)])[0].view(np.int64)
        ticks.append(stamps[1::2] - stamps[::2])
    # wgpu's Python API does not pass on the length of a tick, which is up to 83 ns.
    nanoseconds: float = libf.wgpuQueueGetTimestampPeriod(handle.queue._internal)
    return np.asarray(np.concatenate(ticks) * nanoseconds * 1e-9)
