"""The README's chart: speed on the real models, relative to ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

_ENGINES = {"hybrid": "#2563eb", "ONNX Runtime": "#9ca3af", "OpenVINO": "#d6b37a"}


def draw(times: Mapping[str, Sequence[float]], title: str, path: Path) -> None:
    """`times` has each workload's seconds, in the order of the engines."""
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes, seconds = figure.subplots(), np.array(list(times.values()))
    for number, (engine, colour) in enumerate(_ENGINES.items()):
        speed = seconds[:, 1] / seconds[:, number]
        bars = axes.bar(np.arange(len(times)) + 0.27 * (number - 1), speed, 0.25, label=engine, color=colour)
        if engine == "hybrid":
            axes.bar_label(bars, fmt="%.2f", fontsize=9)
    axes.set_xticks(range(len(times)), [name.replace(".", "\n") for name in times])
    axes.set_ylabel("Speed, ONNX Runtime = 1")
    axes.set_title(title, loc="left", fontsize=11)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
