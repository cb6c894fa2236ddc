"""Gradient rules and optimizer updates on small host tensors, which cost far more in Python than in arithmetic.

Like `shortcuts`, it runs them as their bare NumPy calls. But these stay off the tape and give arrays, so it does less.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid.core import casting, dispatch, tape
from hybrid.core.capture import Trace
from hybrid.core.tensor_base import TensorBase
from hybrid.ir.base.dtypes import Array
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.recipes import Recipe

if TYPE_CHECKING:
    from hybrid.tensors import Tensor

SMALL = 1 << 12  # no function of tensors with fewer elements has enough work for a compiled program
_CALLS_BEFORE_TRACING = 3


class Replay:
    """For one signature of a function that gives tensors. It is for use off the tape, and outside any trace."""

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function, self._calls = function, 0
        self._recipe: Recipe | None = None

    def __call__(self, tensors: Sequence[Tensor]) -> Sequence[Array] | None:
        """The results, which may be views of each other or of the tensors; or None, under autocast or on a GPU."""
        if casting.active.get() is not None:
            return None
        arrays = list(map(dispatch.value_of, tensors))
        for each in arrays:
            if type(each) is not np.ndarray:
                return None
        if self._recipe is None:
            self._calls += 1
            if self._calls <= _CALLS_BEFORE_TRACING:
                return list(map(dispatch.value_of, self._function(*tensors)))
            self._recipe = self._traced([each._type for each in tensors])
        return self._recipe.run(arrays)

    def _traced(self, types: Sequence[TensorType]) -> Recipe:
        trace = Trace()
        with trace.active(), tape.recording(False):
            stand_ins = [dispatch.from_node(trace.builder.parameter(f"x{n}", each)) for n, each in enumerate(types)]
            return Recipe(trace.builder.finish(list(map(dispatch.value_of, self._function(*stand_ins)))))


def replayed(function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any]) -> Sequence[Array] | None:
    """As `Replay`, for a function of tensors and hashable values. It also gives None if a tensor is not small."""
    tensors = [each for each in arguments if isinstance(each, TensorBase)]
    replay = _replay_for(function, *[each._type if isinstance(each, TensorBase) else each for each in arguments])
    return replay and replay(tensors)  # type: ignore[arg-type,return-value]


@functools.lru_cache(maxsize=1024, typed=True)
def _replay_for(function: Callable[..., Sequence[Tensor]], *signature: Any) -> Replay | None:
    if not are_small([each for each in signature if isinstance(each, TensorType)]):
        return None

    def of_tensors(*tensors: Tensor) -> Sequence[Tensor]:
        given = iter(tensors)
        return function(*[next(given) if isinstance(each, TensorType) else each for each in signature])

    return Replay(of_tensors)


def are_small(types: Sequence[TensorType]) -> bool:
    return all(isinstance(count := each.numel, int) and count < SMALL for each in types)
