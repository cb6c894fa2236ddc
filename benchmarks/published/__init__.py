"""Models of the kinds that people publish as ONNX files, beside ONNX Runtime."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np


class Workload(NamedTuple):
    """A file, and the inputs of successive calls, whose lengths differ where the model has one."""

    model: Path
    calls: list[dict[str, np.ndarray]]
    tolerance: float = 1e-4  # of the first call's outputs, as a share of each one's largest element
    measure: Callable[[np.ndarray], np.ndarray] = np.asarray  # what is compared of each output
