"""What a program needs of tensors and of traces."""

from __future__ import annotations

from typing import Any

from hybrid.core import dispatch
from hybrid.core.capture import active_trace as active_trace
from hybrid.core.capture import note_effect as note_effect
from hybrid.core.dispatch import array_of as array_of
from hybrid.core.storage import Storage
from hybrid.runtime.gpu.resident import Resident


def value_of(tensor: Any) -> Any:
    if active_trace.get() is None:
        return dispatch.value_of(tensor)
    refusal = "a compiled program cannot be traced; call the model that it was made from"
    return dispatch.revealed(tensor, dispatch.value_of, refusal)


def as_tensor(value: Any) -> Any:
    if type(value) is Resident:
        return dispatch.over(Storage(value, value.type), value.type)
    return dispatch.from_array(value)
