"""Top-level names that are imported one by one. Those in `names.py` come all at once."""

MODULES = (
    "accelerator",
    "amp",
    "autograd",
    "backends",
    "cpu",
    "cuda",
    "distributed",
    "distributions",
    "fft",
    "func",
    "gpu",
    "grx",
    "linalg",
    "mps",
    "multiprocessing",
    "nn",
    "optim",
    "random",
    "serialization",
    "sparse",
    "special",
    "testing",
    "utils",
    "version",
    "xpu",
)
# These need optional packages, so `from hybrid import *` leaves them out.
OPTIONAL_MODULES = ("einops", "inspect", "onnx", "onnxruntime", "text", "vision")
# Each name, and the module under `hybrid` that defines it.
NAMES = {
    "compile": "compiler.compiling",
    "Program": "compiler.program",
    "jit": "compiler.scripting",
    "trace": "compiler.tracing",
    "load": "training.checkpoints",
    "save": "training.checkpoints",
    "History": "training.fitting",
    "fit": "training.fitting",
    "GradScaler": "amp",
    "autocast": "core.casting",
    "get_autocast_dtype": "core.casting",
    "is_autocast_enabled": "core.casting",
    "set_printoptions": "core.printing",
    "seed": "random",
    "are_deterministic_algorithms_enabled": "settings",
    "get_float32_matmul_precision": "settings",
    "get_num_threads": "settings",
    "set_float32_matmul_precision": "settings",
    "set_num_interop_threads": "settings",
    "set_num_threads": "settings",
    "use_deterministic_algorithms": "settings",
}
_ALSO_AT_THE_TOP = (
    "adaptive_avg_pool1d", "avg_pool1d", "bilinear", "celu", "channel_shuffle", "conv1d", "conv2d", "conv3d",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "cosine_similarity", "hardshrink", "max_pool1d",
    "max_pool2d", "pairwise_distance", "pixel_shuffle", "pixel_unshuffle", "prelu", "selu",
)  # fmt: skip
NAMES |= dict.fromkeys(_ALSO_AT_THE_TOP, "nn.functional")
NAMES |= dict.fromkeys(("cdouble", "cfloat", "complex64", "complex128"), "complex_numbers.pairs")
