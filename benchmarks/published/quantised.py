"""ResNet-50 and MobileNetV2 as ONNX Runtime's static quantiser writes them, in both of its formats."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.published import Workload

# One value that rounds the other way moves many after it by a step, so engines agree only to a few of the 255 steps.
# ONNX Runtime differs from itself by 0.05 on MobileNetV2, with and without its rewrites.
_TOLERANCE = 0.1


def quantise(source: Path, target: Path, images: np.ndarray, form: str, activations: str, per_channel: bool) -> None:
    """`form` is "QDQ" or "QOperator", and `activations` "QInt8" or "QUInt8"."""
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        remaining = iter(images)

        def get_next(self):
            return next(({"x": image} for image in self.remaining), None)

    quantization.quantize_static(
        source,
        target,
        Images(),
        quant_format=quantization.QuantFormat[form],
        activation_type=quantization.QuantType[activations],
        per_channel=per_channel,
    )


def _workload(name: str, model: str, settings: tuple[str, str, bool], folder: Path) -> Workload:
    source, path = folder / f"{model}.onnx", folder / f"{name}.onnx"
    images = np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), dtype=np.float32)
    if not path.exists():
        if not source.exists():
            from benchmarks import export_models

            export_models.main(folder, [model])
        quantise(source, path, images, *settings)
    return Workload(path, [{"x": images[0]}], _TOLERANCE)


WORKLOADS = {
    (name := f"quantised.{model}.{settings[0].lower()}"): partial(_workload, name, model, settings)
    for model in ("resnet50", "mobilenetv2")
    for settings in (("QDQ", "QInt8", True), ("QOperator", "QUInt8", False))
}
