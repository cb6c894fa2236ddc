"""The inference workloads. Each is an ONNX file and its inputs, so that all engines get the same."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("HYBRID_MODELS", "build/models"))

MATMULS = [
    (1, 768, 3072), (4, 1024, 1024), (16, 384, 1536), (33, 517, 1031), (128, 768, 768), (197, 1536, 384),
    (255, 255, 255), (512, 4096, 512), (1000, 100, 1000), (3136, 64, 256), (1023, 1025, 1027), (2048, 2048, 2048),
]  # fmt: skip

# Other sizes of the models: the workload whose inputs are repeated, and the new leading sizes.
RESIZED = {
    "mobilenetv2.b10": ("mobilenetv2.b1", (10,)),
    "minilm.b3s50": ("minilm.b1s128", (3, 50)),
    "minilm.b10s128": ("minilm.b1s128", (10, 128)),
    "minilm.b1s512": ("minilm.b1s128", (1, 512)),
    "distilgpt2.b1s1": ("distilgpt2.b1s64", (1, 1)),
    "distilgpt2.b1s300": ("distilgpt2.b1s64", (1, 300)),
}

GROUPS = {
    "small": ["policy.b1", "mlp.b1", "mlp.b256"],
    "matmul": [f"matmul_{k}x{n}.m{m}" for m, k, n in MATMULS],
    "rows": ["pointwise.4096x1024", "softmax.4096x1024", "layernorm.4096x1024"],
    "models": [
        "resnet50.b1", "resnet50.b8", "mobilenetv2.b1", "minilm.b1s16", "minilm.b1s128", "minilm.b16s128",
        "dinov2.b1", "distilgpt2.b1s64",
    ],
    "others": ["convnext.b1", "whisper.b1", *RESIZED],
}  # fmt: skip

_POINTWISE = """
    a = Mul(x, half)
    b = Add(a, one)
    c = Tanh(b)
    d = Mul(c, x)
    e = Abs(d)
    f = Neg(e)
    g = Exp(f)
    h = Sub(g, half)
    i = Mul(h, b)
    y = Relu(i)
"""


def files(folder: Path, workload: str) -> tuple[Path, Path]:
    return folder / f"{workload.partition('.')[0]}.onnx", folder / f"{workload}.npz"


def prepare(folder: Path, workload: str) -> None:
    """Writes the workload's files unless they are there."""
    model, inputs = files(folder, workload)
    if model.exists() and inputs.exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    if workload in GROUPS["matmul"] + GROUPS["rows"]:
        _write_single_layer(workload, model, inputs)
    elif workload in RESIZED:
        base, sizes = RESIZED[workload]
        prepare(folder, base)
        arrays = np.load(files(folder, base)[1])
        np.savez(inputs, **{name: np.resize(x, sizes + x.shape[len(sizes) :]) for name, x in arrays.items()})
    else:
        subprocess.run([sys.executable, Path(__file__).with_name("export_models.py"), folder, model.stem], check=True)


def _write_single_layer(workload: str, model_path: Path, inputs_path: Path) -> None:
    import onnx

    rng = np.random.default_rng(0)
    rows, depth, columns = 4096, 1024, 1024
    if workload in GROUPS["matmul"]:
        rows, depth, columns = MATMULS[GROUPS["matmul"].index(workload)]
    body, weights = {
        "matmul": ("y = MatMul(x, w)", {"w": rng.standard_normal((depth, columns))}),
        "pointwise": (_POINTWISE, {"half": 0.5, "one": 1}),
        "softmax": ("y = Softmax(x)", {}),
        "layernorm": ("y = LayerNormalization(x, w, b)", {name: rng.standard_normal(depth) for name in "wb"}),
    }[model_path.stem.partition("_")[0]]
    signature = f"layer (float[rows, {depth}] x) => (float[rows, {columns}] y)"
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 20]> {signature} {{ {body} }}')
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(v, np.float32), k) for k, v in weights.items()
    )
    onnx.save(model, model_path)
    np.savez(inputs_path, x=rng.standard_normal((rows, depth), dtype=np.float32))
