"""Generation on the GPU: the decoder as one graph, which appends to a sequence's cache in place."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import hybrid as hy
from hybrid.core import dispatch, tape
from hybrid.core.capture import Trace
from hybrid.ir.base.dtypes import Array, DType, float16, float32, int64
from hybrid.ir.base.sizes import Shape, Size, dim, maximum
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.nodes import Graph
from hybrid.runtime.base.backend import Options
from hybrid.runtime.gpu.arrays import DeviceArray, upload
from hybrid.runtime.gpu.device import shared_device
from hybrid.runtime.gpu.executor import Executor
from hybrid.runtime.pipeline import lowered
from hybrid.tensors import Tensor
from hybrid.text.config import Config
from hybrid.text.decoder import Decoder
from hybrid.text.files.stored import Weights
from hybrid.text.gpu.cache import GpuCache
from hybrid.text.gpu.parts import GpuParts
from hybrid.text.runner import Feed

_PAST, _TOKENS, _WANTED = dim("past"), dim("tokens"), dim("wanted")
_LOGIT_BYTES = 64 << 20  # of one run; a feed that asks for more takes several


class GpuRunner:
    """A `Runner`. The feeds of a step run one after another."""

    def __init__(self, config: Config, weights: Weights) -> None:
        shared_device()  # without an adapter, fail before any weight is read
        self._vocabulary = config.vocabulary
        self._buffers, self._width = 2 * len(config.layers), config.key_heads * config.head_size
        self.position_bytes = self._buffers * self._width * float16.itemsize
        graph, self._weights = traced_step(config, weights)
        # A run writes only beyond the cache's length, so one that fails has nothing to take back.
        self._executor = Executor(lowered(graph, Options("gpu")), in_place=graph.states, undoes=False)
        assert len(self._executor.planner.patched) == self._buffers  # a copy would lose the cache's spare room

    def new_cache(self) -> GpuCache:
        """An empty one."""
        return GpuCache(self._buffers, self._width)

    def step(self, feeds: Sequence[Feed]) -> Array:
        """Appends to each cache. Gives the logits that the feeds ask for, in order, as float32 [rows, vocabulary]."""
        most = max(_LOGIT_BYTES // (4 * self._vocabulary), 1)
        logits = []
        for cache, ids, wanted in feeds:
            assert isinstance(cache, GpuCache)
            start, first_wanted, arrays = 0, len(ids) - wanted, cache.arrays(cache.length + len(ids))
            for stop in (*range(first_wanted + most, len(ids), most), len(ids)):
                dims = {"past": cache.length + start, "tokens": stop - start, "wanted": stop - max(start, first_wanted)}
                inputs = [upload(np.array(ids[start:stop], np.int64)), *arrays, *self._weights]
                dims["is_long"] = int(cache.is_long)
                logits.append(self._executor.run_to_host(inputs, dims, staying=range(self._buffers))[-1])
                start = stop
        for cache, ids, _ in feeds:
            cache.length += len(ids)
        return np.concatenate(logits)


def traced_step(config: Config, weights: Weights) -> tuple[Graph, list[DeviceArray]]:
    """The graph, and its last inputs: the weights. It takes ids and the caches first, and gives those and logits."""
    trace = Trace()

    def given(name: str, dtype: DType, shape: Shape) -> Tensor:
        return dispatch.from_node(trace.builder.parameter(name, TensorType(dtype, shape)))

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for number, new in enumerate((key, value), 2 * layer):
            rows = new.flatten(1).to(float16)
            caches[number] = dispatch.apply("place", caches[number], rows, starts=(_PAST, 0), steps=(1, 1))
        return _attention(config, config.layers[layer].window, query, caches[2 * layer], caches[2 * layer + 1])

    with trace.active(), tape.recording(False):
        ids, shape = given("ids", int64, (_TOKENS,)), (_PAST + _TOKENS, config.key_heads * config.head_size)
        caches = [given(f"cache{number}", float16, shape) for number in range(2 * len(config.layers))]
        decoder = Decoder(config, parts := GpuParts(weights, trace.builder))
        is_long = dispatch.scalar_tensor(dim("is_long"), int64) > 0
        logits = decoder(ids, _counted(_PAST, _TOKENS), attend, _counted(_TOKENS - _WANTED, _WANTED), is_long)
        graph = trace.builder.finish([dispatch.value_of(each) for each in (*caches, logits)])
    return graph.updating({number: number + 1 for number in range(len(caches))}), parts.arrays


def _counted(start: Size, count: Size) -> Tensor:
    return dispatch.apply("iota", length=count) + dispatch.scalar_tensor(start, int64)


def _attention(config: Config, window: int | None, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The queries that share a key head are rows of one product. Positions before the window are not read."""
    heads, group, size = config.key_heads, config.heads // config.key_heads, config.head_size
    first = maximum(_PAST + 1 - window, 0) if window else 0
    count = _PAST + _TOKENS - first

    def shaped(x: Tensor, *shape: Size) -> Tensor:
        return dispatch.apply("reshape", x, shape=shape)

    def by_head(cache: Tensor) -> Tensor:
        seen = dispatch.apply("slice", cache, starts=(first, 0), steps=(1, 1), shape=(count, heads * size))
        return shaped(seen, count, heads, size).transpose(0, 1).to(float32)

    rows = shaped(shaped(query, _TOKENS, heads, group, size).transpose(0, 1), heads, _TOKENS * group, size)
    at = dispatch.apply("broadcast", _counted(_PAST, _TOKENS).unsqueeze(1), shape=(_TOKENS, group))
    at, positions = shaped(at, _TOKENS * group, 1), _counted(first, count)
    visible = (positions <= at) & (positions > at - window) if window else positions <= at
    scores = hy.where(visible, rows @ by_head(keys).mT * config.attention_scale, -math.inf)
    mixed = shaped(scores.softmax(-1) @ by_head(values), heads, _TOKENS, group, size)
    return shaped(mixed.transpose(0, 1), _TOKENS, heads * group, size)
