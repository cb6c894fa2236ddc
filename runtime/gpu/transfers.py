"""Copies between the host and the GPU. The device is loaded only for the first."""

from __future__ import annotations

from typing import Any

from hybrid.ir.base.dtypes import Array
from hybrid.runtime.gpu.resident import Resident


def placed(value: Array | Resident, on_gpu: bool) -> Any:
    """The value itself if it is on that device, and otherwise a copy."""
    if (type(value) is Resident) == on_gpu:
        return value
    from hybrid.runtime.gpu.arrays import download, upload
    from hybrid.runtime.gpu.eager import row_major

    return download([row_major(value)])[0] if isinstance(value, Resident) else Resident(upload(value))
