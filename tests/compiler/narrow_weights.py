"""Small ONNX models whose weights are narrow, each with the float32 values that those stand for."""

import ml_dtypes
import numpy as np

from tests.compiler.guarded import normal
from tests.onnx_.support import model_from

INTEGERS = {
    "int8": (np.int8, -128, 128),
    "uint8": (np.uint8, 0, 256),
    "int4": (ml_dtypes.int4, -8, 8),
    "uint4": (ml_dtypes.uint4, 0, 16),
    "int2": (ml_dtypes.int2, -2, 2),
}
FORMS = [
    "float16",
    "bfloat16",
    "int8 0",
    "int8 1",
    "uint8 1",
    "int4 1",
    "int4 0 32",
    "uint4 0 32",
    "uint4 1 32",
    "int2 0 64",
]

# The graph around the weight `w`, and the weight's shape. No count of columns fills whole panels.
LAYERS = {
    "matmul": ("(float[n, 256] x) => (y) {{ {} y = MatMul(x, w) }}", (256, 250)),
    "odd depth": ("(float[n, 255] x) => (y) {{ {} y = MatMul(x, w) }}", (255, 250)),
    "deep": ("(float[n, 4160] x) => (y) {{ {} y = MatMul(x, w) }}", (4160, 122)),
    "transposed": ("(float[n, 256] x) => (y) {{ {} y = Gemm<transB = 1>(x, w) }}", (250, 256)),
    "convolution": ("(float[n, 64, 3, 3] x) => (y) {{ {} y = Conv<strides = [2, 2]>(x, w) }}", (122, 64, 3, 3)),
    "groups": ("(float[n, 128, 2, 2] x) => (y) {{ {} y = Conv<group = 2>(x, w) }}", (244, 64, 2, 2)),
    "embedding": ("(int64[n] x) => (y) {{ {} y = Gather(w, x) }}", (255, 256)),
    "parts": (
        "(float[n, 256] x) => (y) {{ {} a, b = Split<axis = 1, num_outputs = 2>(w) "
        "p = MatMul(x, a) q = MatMul(x, b) y = Mul(p, q) }}",
        (256, 256),
    ),
}


def narrow_model(layer, form):
    """A form is a type and, for integers, the axis of their scales and the size of a block along it.

    Gives the model, the same one with float32 weights, and the bytes that the narrow weights have.
    """
    (text, shape), (name, *numbers) = LAYERS[layer], form.split()
    if name in INTEGERS:
        step, tensors, wide = _quantised(shape, name, *map(int, numbers))
    else:
        tensors = {"stored": normal(*shape).astype(name)}
        step, wide = "w = Cast<to = 1>(stored)", tensors["stored"].astype(np.float32)
    model = model_from(text.format(step), 25, **tensors)
    size = sum(len(tensor.raw_data) for tensor in model.graph.initializer)
    return model, model_from(text.format(""), 25, w=wide), size


def _quantised(shape, name, axis, block=0):
    rng, (dtype, low, end) = np.random.default_rng(0), INTEGERS[name]
    own = [-(-length // block) if n == axis else length for n, length in enumerate(shape)] if block else [shape[axis]]
    codes, scale = rng.integers(low, end, shape, np.int16), rng.uniform(0.5, 1, own).astype(np.float32)
    zero = rng.integers(low, end, own, np.int16) * (low == 0)

    def spread(values):
        if block:
            return values.repeat(block, axis).take(range(shape[axis]), axis)
        return values.reshape(-1, *[1] * (len(shape) - 1 - axis))

    tensors = {"codes": codes.astype(dtype), "scale": scale} | ({"zero": zero.astype(dtype)} if low == 0 else {})
    step = f"w = DequantizeLinear<axis = {axis}, block_size = {block}>({', '.join(tensors)})"
    return step, tensors, (codes - spread(zero)).astype(np.float32) * spread(scale)


def input_for(graph, rows):
    (port,) = graph.inputs
    return normal(rows, *port.shape[1:]) if port.dtype.is_floating_point else np.arange(rows) * 97 % 255
