"""Top-level names that are imported on first use, so that a process that only runs a stored model starts sooner."""

MODULES = ("grx", "nn", "optim", "utils")
# These need optional packages, so `from hybrid import *` leaves them out.
OPTIONAL_MODULES = ("inspect", "onnx", "onnxruntime", "text")
# Each name, and the module under `hybrid` that defines it.
NAMES = {
    "jit": "compiler.steps.jit",
    "trace": "compiler.tracing",
    "load": "training.checkpoints",
    "save": "training.checkpoints",
    "History": "training.fitting",
    "fit": "training.fitting",
}
