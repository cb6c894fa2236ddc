"""Caches of what is slow to make: shaders, their pipelines, and bind groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np
import wgpu

from hybrid.codegen.wgsl.language.module import FIRST_BUFFER_BINDING, SIZES_BINDING, STATUS_BINDING, Shader, Target
from hybrid.codegen.wgsl.schedules.choice import generate
from hybrid.ir.base.errors import DeviceError
from hybrid.ir.base.sizes import Size
from hybrid.ir.kernel.kernels import Kernel
from hybrid.runtime.gpu.memory import Memory
from hybrid.runtime.gpu.queue import OFFSET_ALIGNMENT, STATUS_BYTES, Queue

_MAX_BINDINGS = 16  # Metal has 31, and keeps some for itself
SHARED_SIZES_BYTES = 128 << 10
_TABLE_BYTES = 1 << 20


class TooManyBindings(DeviceError):
    """A kernel's buffers, some of which take several bindings, do not fit in one shader."""


@dataclass(frozen=True, eq=False)
class Pipeline:
    shader: Shader
    handle: Any
    layout: Any


class Pipelines:
    def __init__(self, handle: Any, target: Target, memory: Memory, queue: Queue) -> None:
        self._handle, self._target, self._memory, self._queue = handle, target, memory, queue
        self.max_bindings = min(handle.limits["max-storage-buffers-per-shader-stage"], _MAX_BINDINGS)
        self.built = self.bound = 0
        # Where a plan's sizes change from launch to launch, they all go here, and one bind group serves them all.
        self.shared_sizes = self._uniform(SHARED_SIZES_BYTES)
        self.of_kernel = lru_cache(2048)(self._of_kernel)
        self.bind_group = lru_cache(16384)(self._bind_group)
        self._compiled = lru_cache(2048)(self._compile)
        self._layout = cache(self._make_layout)
        self._table, self._table_end = self._uniform(_TABLE_BYTES), 0
        self._rows: dict[tuple[int, ...], tuple[Any, int]] = {}

    def _of_kernel(self, kernel: Kernel, pages: tuple[int, ...]) -> list[tuple[Size, Pipeline]]:
        """A pipeline for each of the kernel's shaders, after the size that is at least 0 where it suits."""
        return [(suits, self.of_shader(shader)) for suits, shader in generate(kernel, self._target, pages)]

    def of_shader(self, shader: Shader) -> Pipeline:
        if (count := len(shader.written) + shader.can_fail) > self.max_bindings:
            raise TooManyBindings(
                f"a kernel needs {count} bindings for its tensors, and this GPU has {self.max_bindings}"
            )
        layout = self._layout(bool(shader.dims), shader.can_fail, shader.written)
        return Pipeline(shader, self._compiled(shader.source, layout), layout)

    def _compile(self, source: str, layout: Any) -> Any:
        self.built += 1
        try:
            return self._handle.create_compute_pipeline(
                layout=self._handle.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self._handle.create_shader_module(code=source), "entry_point": "main"},
            )
        except wgpu.GPUError as error:
            raise DeviceError(f"the GPU's driver refused a generated shader: {error}") from None

    def _make_layout(self, has_sizes: bool, can_fail: bool, written: tuple[bool, ...]) -> Any:
        kinds: dict[int, dict[str, Any]] = {
            FIRST_BUFFER_BINDING + number: {"type": "storage" if writes else "read-only-storage"}
            for number, writes in enumerate(written)
        }
        if has_sizes:
            kinds[SIZES_BINDING] = {"type": "uniform", "has_dynamic_offset": True}
        if can_fail:
            kinds[STATUS_BINDING] = {"type": "storage", "has_dynamic_offset": True}
        entries = [
            {"binding": at, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": kind} for at, kind in kinds.items()
        ]
        return self._handle.create_bind_group_layout(entries=entries)

    def _uniform(self, nbytes: int) -> Any:
        buffer = self._handle.create_buffer(size=nbytes, usage="UNIFORM|COPY_DST")
        self._handle.queue.write_buffer(buffer, 0, bytes(nbytes))  # as for the queue's status
        return buffer

    def place_of(self, sizes: tuple[int, ...]) -> tuple[Any, int]:
        """A buffer that has these sizes for good, and their offset. Many share one, so new sizes need no bind group."""
        if sizes not in self._rows:
            nbytes = -(-4 * len(sizes) // OFFSET_ALIGNMENT) * OFFSET_ALIGNMENT
            if self._table_end + nbytes > self._table.size:  # the full one lives on in the launches that use it
                self._table, self._table_end, self._rows = self._uniform(_TABLE_BYTES), 0, {}
                self.bind_group.cache_clear()
            offset, self._table_end = self._table_end, self._table_end + nbytes
            self._handle.queue.write_buffer(self._table, offset, np.array(sizes, np.int32))
            self._rows[sizes] = self._table, offset
        return self._rows[sizes]

    def _bind_group(
        self, layout: Any, uniform: Any, size_count: int, can_fail: bool, pages: Sequence[tuple[int, int]]
    ) -> Any:
        """A launch's sizes are in the buffer `uniform`. `pages` has a buffer's number and a page for each binding."""
        resources: dict[int, dict[str, Any]] = {}
        for binding, (number, page) in enumerate(pages, FIRST_BUFFER_BINDING):
            buffer, start = self._memory.buffers[number], page * self._target.page_bytes
            resources[binding] = {
                "buffer": buffer,
                "offset": start,
                "size": min(buffer.size - start, self._target.page_bytes),
            }
        if size_count:
            resources[SIZES_BINDING] = {"buffer": uniform, "size": -(-size_count // 4) * 16}
        if can_fail:
            resources[STATUS_BINDING] = {"buffer": self._queue.status, "size": STATUS_BYTES}
        self.bound += 1
        entries = [{"binding": binding, "resource": resource} for binding, resource in resources.items()]
        return self._handle.create_bind_group(layout=layout, entries=entries)
