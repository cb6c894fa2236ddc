"""The command queue. Launches wait here until something is read, and the faults that they report come back with it."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native._api import lib, libf

from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.errors import DeviceError, OutOfRangeError
from hybrid.runtime.gpu.loss import raise_if_lost
from hybrid.runtime.gpu.precision import HalfOverflow

STATUS_BYTES = 16
OFFSET_ALIGNMENT = _STATUS_SPACING = 256  # of a binding, by the baseline limits
_STATUS_SLOTS = 16  # a run whose wait was interrupted keeps its own, so that no later one gets its fault
SPARE_STATUS = _STATUS_SLOTS * _STATUS_SPACING  # the offset of one more, which nobody reads
_LAUNCHES_PER_SUBMISSION = 512  # beyond this many, the device starts on eager work without waiting for a read
_STAGING_BYTES_KEPT = 64 << 20
# wgpu never frees commands that are finished and not submitted. After so many of those, none is finished ahead.
_MAX_UNSUBMITTED = 16
_RECENT_SECONDS = 2e-4  # a write this recent shows as well as a test of its own that the device is there


class Launch(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int]
    can_fail: bool
    sizes_at: tuple[int, ...] = ()  # the offset of its sizes in their buffer, if it has any


class Region(NamedTuple):
    """The start of a buffer."""

    buffer: Any
    nbytes: int


class Verdict:
    """Whether a run met a fault. That is known once the queue has been read."""

    __slots__ = ("fault",)

    def __init__(self) -> None:
        self.fault: tuple[int, int, int] | None = None

    def raise_fault(self) -> None:
        if self.fault is None:
            return
        kind, index, limit = self.fault
        if kind == 1:
            raise OutOfRangeError(f"index {index} is out of range for a size of {limit}")
        if kind == 3:
            raise HalfOverflow("an activation is beyond 65,504, the largest float16; compile with precision='float32'")
        raise DeviceError("an integer result does not fit in the 32 bits that the GPU computes with")


class _Readback(NamedTuple):
    mapping: Any
    spans: list[slice]  # of the staging buffer; the last has the status
    verdicts: list[Verdict]


@contextmanager
def out_of_memory_as_error(nbytes: int) -> Iterator[None]:
    try:
        yield
    except wgpu.GPUError as error:
        raise DeviceError(f"the GPU is out of memory: it cannot provide {nbytes:,} more bytes") from error


class Queue:
    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.status = handle.create_buffer(size=SPARE_STATUS + STATUS_BYTES, usage="STORAGE|COPY_SRC|COPY_DST")
        # wgpu zeroes memory before its first use, but overlooks a use at a dynamic offset, and so would erase a fault.
        handle.queue.write_buffer(self.status, 0, bytes(self.status.size))
        self.submissions = self.readbacks = self.dispatches = 0
        self._runs: list[tuple[Sequence[Launch], int]] = []  # each with the offset of its status
        self._waiting = 0
        self._verdicts: list[Verdict] = []
        self._staging: Any = None
        self._awaited: _Readback | None = None
        self._last_work: object = None
        self._encoded_ahead: Any = None  # an encoder, or its finished commands
        self._unsubmitted, self._wrote_at = 0, 0.0

    def add(self, launches: Sequence[Launch], can_fail: bool) -> Verdict | None:
        """Queues one run of a plan."""
        if can_fail and len(self._verdicts) == _STATUS_SLOTS:
            self.read([])
        elif self._waiting >= _LAUNCHES_PER_SUBMISSION:
            self.flush()
        self._runs.append((launches, len(self._verdicts) * _STATUS_SPACING))
        self._waiting += len(launches)
        self.dispatches += len(launches)
        if not can_fail:
            return None
        self._verdicts.append(Verdict())
        return self._verdicts[-1]

    def flush(self) -> None:
        """Submits what is queued, without waiting for it."""
        if self._runs:
            self._submit(self._encode(self._runs, []))

    def write(self, buffer: Any, words: Array) -> None:
        self.flush()  # a write overtakes whatever is not submitted yet
        with out_of_memory_as_error(words.nbytes):
            self._handle.queue.write_buffer(buffer, 0, words)
        self._wrote_at = time.perf_counter()

    def copy(self, source: Any, target: Any, nbytes: int | None = None) -> None:
        """All of one buffer, or its first bytes, to the start of another."""
        self.flush()
        encoder = self._handle.create_command_encoder()
        encoder.copy_buffer_to_buffer(source, 0, target, 0, source.size if nbytes is None else -(-nbytes // 4) * 4)
        self._submit(encoder)

    def _submit(self, commands: Any) -> None:
        if isinstance(commands, wgpu.GPUCommandEncoder):
            commands = commands.finish()
        else:
            if time.perf_counter() - self._wrote_at > _RECENT_SECONDS:
                raise_if_lost(self._handle)  # as finishing and writing do; submitting would abort
            self._unsubmitted -= 1
        self._runs, self._waiting = [], 0
        self.submissions += 1
        self._handle.queue.submit([commands])

    def _encode(self, runs: Sequence[tuple[Sequence[Launch], int]], copies: Sequence[tuple[Region, int]]) -> Any:
        encoder = self._handle.create_command_encoder()
        if runs:
            compute = encoder.begin_compute_pass()
            for launches, status_offset in runs:
                encode_launches(compute, launches, status_offset)
            compute.end()
        for (buffer, nbytes), start in copies:
            encoder.copy_buffer_to_buffer(buffer, 0, self._staging, start, nbytes)
            if buffer is self.status:
                encoder.clear_buffer(buffer, 0, nbytes)
        return encoder

    def read(self, regions: Sequence[Region]) -> list[Array]:
        """Runs all that is queued, and gives the regions' bytes: one submission and one readback."""
        if self._awaited:  # an interrupt ended the last wait, and its verdicts are still to be had
            self._collect(self._awaited)
        copies, spans, end = [], [], 0
        for buffer, nbytes in (*regions, Region(self.status, len(self._verdicts) * _STATUS_SPACING)):
            spans.append(slice(end, end + nbytes))
            if nbytes:
                copies.append((Region(buffer, -(-nbytes // 4) * 4), end))
            end += -(-nbytes // 16) * 16
        if not end:  # only to have something to wait for
            copies, end = [(Region(self.status, STATUS_BYTES), 0)], STATUS_BYTES
        if end > self._handle.limits["max-buffer-size"] and len(copies) > 1:
            return self.read([]) + [part for region in regions for part in self.read([region])]
        if self._staging is None or self._staging.size < end:
            with out_of_memory_as_error(end):
                self._staging = self._handle.create_buffer(size=end, usage="MAP_READ|COPY_DST")
        # wgpu cannot replay commands. So when the same work keeps coming, its next encoding overlaps this run.
        runs, work = self._runs, (self._runs, copies, self._staging)
        repeated, ahead = work == self._last_work, self._encoded_ahead
        self._last_work, self._encoded_ahead = work, None
        self._submit(ahead if repeated and ahead else self._encode(runs, copies))
        # NOSYNC spares the empty submission that wgpu otherwise makes first; its own read_buffer does the same.
        mapping = self._staging.map_async("READ_NOSYNC", 0, end)
        self._awaited, self._verdicts = _Readback(mapping, spans, self._verdicts), []
        if repeated:
            self._encoded_ahead = self._encode(runs, copies)
            if self._unsubmitted < _MAX_UNSUBMITTED:
                self._encoded_ahead, self._unsubmitted = self._encoded_ahead.finish(), self._unsubmitted + 1
        return self._collect(self._awaited)

    def _collect(self, readback: _Readback) -> list[Array]:
        try:
            readback.mapping.sync_wait()
        except RuntimeError as error:
            raise DeviceError(f"the GPU did not finish its work: {error}") from None
        mapped = self._staging.read_mapped(copy=False)
        *parts, status = [np.array(mapped[span], np.uint8) for span in readback.spans]
        records = status.view(np.int32).reshape(-1, _STATUS_SPACING // 4)[:, : STATUS_BYTES // 4].tolist()
        for verdict, (raised, kind, index, limit) in zip(readback.verdicts, records, strict=True):
            verdict.fault = (kind, index, limit) if raised else None
        self._awaited = None
        self._staging.unmap()
        if self._staging.size > _STAGING_BYTES_KEPT:
            self._staging = self._last_work = self._encoded_ahead = None
        self.readbacks += 1
        return parts


def _encode_launches(compute: Any, launches: Sequence[Launch], status_offset: int) -> None:
    inside = compute._internal
    for pipeline, bind_group, grid, can_fail, sizes_at in launches:
        offsets = (*sizes_at, status_offset) if can_fail else sizes_at
        lib.wgpuComputePassEncoderSetPipeline(inside, pipeline._internal)
        lib.wgpuComputePassEncoderSetBindGroup(inside, 0, bind_group._internal, len(offsets), offsets)
        lib.wgpuComputePassEncoderDispatchWorkgroups(inside, *grid, 1)


# wgpu's own methods watch for errors around each call, which takes longer than the call. This watches once for all.
encode_launches: Callable[[Any, Sequence[Launch], int], None] = libf._make_proxy_func("dispatch", _encode_launches)
