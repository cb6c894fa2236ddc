"""The names of `hybrid` that come with tensors. The package takes them all when one is first asked for."""

import math as _math
from typing import TYPE_CHECKING

from hybrid import catalog as _catalog
from hybrid import late_names as _late
from hybrid.autograd.modes import enable_grad, inference_mode, is_grad_enabled, no_grad, set_grad_enabled
from hybrid.core.devices import Device as device
from hybrid.core.devices import get_default_device, set_default_device
from hybrid.core.dispatch import is_tensor
from hybrid.core.misuse import explain_misuse as _explain_misuse
from hybrid.core.size import Size
from hybrid.ir.base.dtypes import DType as dtype
from hybrid.ir.base.dtypes import (
    bfloat16,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from hybrid.ir.base.dtypes import bool_ as bool
from hybrid.ir.base.errors import (
    ArgumentError,
    AutogradError,
    DeviceError,
    DTypeError,
    Error,
    FormatError,
    OutOfRangeError,
    ShapeError,
    TraceError,
    UnsupportedError,
)
from hybrid.ir.graph.nodes import Graph
from hybrid.ops.control import cond, while_loop
from hybrid.ops.creation import (
    arange,
    as_tensor,
    empty,
    empty_like,
    eye,
    from_dlpack,
    from_numpy,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tensor,
    zeros,
    zeros_like,
)
from hybrid.ops.einsum import einsum
from hybrid.ops.formats import Layout as layout
from hybrid.ops.formats import (
    channels_last,
    channels_last_3d,
    contiguous_format,
    memory_format,
    preserve_format,
    sparse_coo,
    strided,
)
from hybrid.ops.indexing import gather, index_select, repeat_interleave, scatter, scatter_add, where
from hybrid.ops.matrices import diag, diagonal, tril, triu
from hybrid.ops.pointwise import (
    abs,
    add,
    addcdiv,
    addcmul,
    bitwise_and,
    bitwise_left_shift,
    bitwise_not,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clamp,
    clone,
    div,
    eq,
    floor,
    floor_divide,
    fmod,
    ge,
    gt,
    isclose,
    isfinite,
    isinf,
    isnan,
    le,
    lerp,
    logical_and,
    logical_not,
    logical_or,
    lt,
    masked_fill,
    maximum,
    minimum,
    mul,
    nan_to_num,
    ne,
    neg,
    pow,
    reciprocal,
    relu,
    remainder,
    round,
    rsqrt,
    sign,
    sqrt,
    square,
    sub,
    trunc,
)
from hybrid.ops.products import bmm, dot, matmul, mm, mv, outer
from hybrid.ops.promotion import finfo, get_default_dtype, set_default_dtype
from hybrid.ops.reductions import (
    all,
    allclose,
    amax,
    amin,
    any,
    argmax,
    argmin,
    argsort,
    cumsum,
    equal,
    log_softmax,
    logsumexp,
    max,
    mean,
    min,
    norm,
    prod,
    softmax,
    sort,
    std,
    sum,
    topk,
    var,
)
from hybrid.ops.sampling import (
    bernoulli,
    multinomial,
    normal,
    rand,
    rand_like,
    randint,
    randint_like,
    randn,
    randn_like,
    randperm,
)
from hybrid.ops.selection import masked_select, nonzero, unique
from hybrid.ops.shapes import (
    broadcast_tensors,
    cat,
    chunk,
    flatten,
    flip,
    movedim,
    narrow,
    permute,
    reshape,
    roll,
    split,
    squeeze,
    stack,
    t,
    transpose,
    unbind,
    unflatten,
    unsqueeze,
)
from hybrid.ops.tensor_types import (
    BFloat16Tensor,
    BoolTensor,
    ByteTensor,
    CharTensor,
    DoubleTensor,
    FloatTensor,
    HalfTensor,
    IntTensor,
    LongTensor,
    ShortTensor,
    set_default_tensor_type,
)
from hybrid.ops.transcendental import atan, cos, erf, exp, expm1, log, log1p, log2, log10, sigmoid, sin, tan, tanh
from hybrid.random import Generator, get_rng_state, initial_seed, manual_seed, set_rng_state
from hybrid.tensors import Tensor

e, inf, nan, newaxis, pi = _math.e, _math.inf, _math.nan, None, _math.pi
clip, concat = clamp, cat
half, float, double, short, int, long = float16, float32, float64, int16, int32, int64

if TYPE_CHECKING:
    from hybrid import autograd, cpu, cuda, gpu, grx, linalg, nn, optim, random, sparse, special, utils
    from hybrid.compiler.compiling import compile
    from hybrid.compiler.program import Program
    from hybrid.compiler.steps.jit import jit
    from hybrid.compiler.tracing import trace
    from hybrid.training.checkpoints import load, save
    from hybrid.training.fitting import History, fit


# Type checkers read only this list. The names of the tables join it as the module runs.
__all__ = [
    "ArgumentError", "AutogradError", "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DTypeError",
    "DeviceError", "DoubleTensor", "Error", "FloatTensor", "FormatError", "Generator", "Graph", "HalfTensor", "History",
    "IntTensor", "LongTensor", "OutOfRangeError", "Program", "ShapeError", "ShortTensor", "Size", "Tensor",
    "TraceError", "UnsupportedError", "abs", "add", "addcdiv", "addcmul", "all", "allclose", "amax", "amin", "any",
    "arange", "argmax", "argmin", "argsort", "as_tensor", "atan", "autograd", "bernoulli", "bfloat16", "bitwise_and",
    "bitwise_left_shift", "bitwise_not", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bmm", "bool",
    "broadcast_tensors", "cat", "ceil", "channels_last", "channels_last_3d", "chunk", "clamp", "clip", "clone",
    "compile", "concat", "cond", "contiguous_format", "cos", "cpu", "cuda", "cumsum", "device", "diag", "diagonal",
    "div", "dot", "double", "dtype", "e", "einsum", "empty", "empty_like", "enable_grad", "eq", "equal", "erf", "exp",
    "expm1", "eye", "finfo", "fit", "flatten", "flip", "float", "float16", "float32", "float64", "floor",
    "floor_divide", "fmod", "from_dlpack", "from_numpy", "full", "full_like", "gather", "ge", "get_default_device",
    "get_default_dtype", "get_rng_state", "gpu", "grx", "gt", "half", "index_select", "inf", "inference_mode",
    "initial_seed", "int", "int8", "int16", "int32", "int64", "is_grad_enabled", "is_tensor", "isclose", "isfinite",
    "isinf", "isnan", "jit", "layout", "le", "lerp", "linalg", "linspace", "load", "log", "log1p", "log2", "log10",
    "log_softmax", "logical_and", "logical_not", "logical_or", "logsumexp", "long", "lt", "manual_seed", "masked_fill",
    "masked_select", "matmul", "max", "maximum", "mean", "memory_format", "min", "minimum", "mm", "movedim", "mul",
    "multinomial", "mv", "nan", "nan_to_num", "narrow", "ne", "neg", "newaxis", "nn", "no_grad", "nonzero", "norm",
    "normal", "ones", "ones_like", "optim", "outer", "permute", "pi", "pow", "preserve_format", "prod", "rand",
    "rand_like", "randint", "randint_like", "randn", "randn_like", "random", "randperm", "reciprocal", "relu",
    "remainder", "repeat_interleave", "reshape", "roll", "round", "rsqrt", "save", "scatter", "scatter_add",
    "set_default_device", "set_default_dtype", "set_default_tensor_type", "set_grad_enabled", "set_rng_state", "short",
    "sigmoid", "sign", "sin", "softmax", "sort", "sparse", "sparse_coo", "special", "split", "sqrt", "square",
    "squeeze", "stack", "std", "strided", "sub", "sum", "t", "tan", "tanh", "tensor", "topk", "trace", "transpose",
    "tril", "triu", "trunc", "uint8", "uint16", "uint32", "uint64", "unbind", "unflatten", "unique", "unsqueeze",
    "utils", "var", "where", "while_loop", "zeros", "zeros_like",
]  # fmt: skip
__all__ += sorted(
    {*_late.MODULES, *_late.NAMES, *_catalog.FUNCTIONS}.difference(__all__, ["_assert", "_standard_gamma"])
)

DEFINED = {name: globals()[name] for name in ("__all__", *__all__) if name in globals()} | {"__name__": "hybrid"}
_explain_misuse(DEFINED)
