"""The table of operations that drives every check: against PyTorch, of gradients, and of each back end.

    for op, dtype, sample in cases():
        arrays = op.arrays(sample, dtype)                      # seeded NumPy inputs
        function = op.on(hybrid)                               # tensors in; a tensor or a tuple out
        program = hybrid.compile(function, *arrays)
        op.check(program(*arrays), op.eager(arrays), dtype)    # types, shapes and values

A sample has one entry for each input: a shape, for values of the dtype under test from the operation's
`domain`; `Index(shape, limit)` for int64; `Mask(shape)` for bool; or `Exactly(values)`. Each operation's
first sample is small, for the gradient check. `errors` pairs samples with the error that they raise.
"""

# ruff: noqa: E501
import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import hybrid as hy

FLOATS = ("float32", "float64")
INTEGERS = ("int64", "int32", "uint8")
NUMBERS = FLOATS + INTEGERS
ANY = (*NUMBERS, "bool")


class Index(NamedTuple):
    shape: tuple
    limit: int
    low: int = 0


class Mask(NamedTuple):
    shape: tuple


class Exactly(NamedTuple):
    values: object
    dtype: str | None = None  # the dtype under test, unless given


@dataclass(frozen=True)
class Op:
    name: str
    function: Callable  # of (lib, *tensors), where lib is hybrid or torch
    samples: list
    dtypes: tuple = FLOATS
    domain: tuple = (-3, 3)
    special: tuple = ()  # more samples, for floating-point types only
    errors: tuple = ()
    slack: float = 1  # times the usual tolerance
    differentiable: bool = True
    compiles: bool = True  # False where a shape depends on data, or the host does the work

    def on(self, lib):
        return lambda *tensors: self.function(lib, *tensors)

    def samples_for(self, dtype):
        return [*self.samples, *(self.special if "float" in dtype else ())]

    def arrays(self, sample, dtype):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [self._array(entry, dtype, rng) for entry in sample]

    def _array(self, entry, dtype, rng):
        if isinstance(entry, Index):
            return np.asarray(rng.integers(entry.low, entry.limit, entry.shape))
        if isinstance(entry, Exactly):
            return np.array(entry.values, entry.dtype or dtype)
        if isinstance(entry, Mask) or dtype == "bool":
            return np.asarray(rng.random(entry.shape if isinstance(entry, Mask) else entry) < 0.6)
        low, high = self.domain
        if "float" in dtype:
            return np.asarray(rng.uniform(low, high, entry), dtype)
        return np.asarray(rng.integers(max(math.ceil(low * 3), 0 if "u" in dtype else -99), high * 3, entry), dtype)

    def eager(self, arrays, lib=hy):
        """The results as arrays."""
        return [each.detach().cpu().numpy() for each in listed(self.on(lib)(*map(lib.tensor, arrays)))]

    def check(self, actual, expected, dtype):
        """Floating-point results may differ by a few roundings of themselves, and of the largest finite one."""
        tolerance = self.slack * (1e-12 if dtype == "float64" else 3e-6)
        for ours, theirs in zip(map(np.asarray, listed(actual)), listed(expected), strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            if theirs.dtype.kind != "f":
                np.testing.assert_array_equal(ours, theirs)
                continue
            rtol = max(tolerance, self.slack * 3e-6 * (theirs.dtype != np.float64))
            scale = np.abs(theirs[np.abs(theirs) < 1e4]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol * scale)


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def cases(dtypes=ANY, compiled=True):
    """Each (op, dtype, sample) among `dtypes`. With `compiled`, only the operations that compile."""
    return [
        (op, dtype, sample)
        for op in OPS
        for dtype in op.dtypes
        for sample in op.samples_for(dtype)
        if dtype in dtypes and (op.compiles or not compiled)
    ]


# Lengths fall on both sides of the vector widths 4, 8 and 16, and of tiles of 64.
ONE = [[(2, 3)], [()], [(0, 3)], [(7,)], [(16,)], [(3, 17)], [(2, 3, 65)]]
TWO = [[(2, 3), (2, 3)], [(), ()], [(0, 3), (3,)], [(4, 1), (1, 15)], [(2, 3, 33), (33,)], [(5, 16), (5, 1)]]
CUBES = [[(2, 3, 4)], [(3, 17, 5)], [(4, 2, 33)], [(65, 3, 16)]]
ROWS = [[(2, 5)], [(1, 1)], [(3, 15)], [(7, 16)], [(5, 33)], [(2, 257)]]
IMAGES = [[(1, 2, 5, 4)], [(2, 3, 7, 9)], [(1, 17, 8, 6)]]
EDGES = ([Exactly([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 100.0, -200.0, 1e30, -1e30, 0.5, 2.5])],)
FINITE_EDGES = ([Exactly([math.nan, 0.0, 1.0, -1.0, 30.0, -30.0, 1e4, -1e4])],)
EDGE_PAIRS = (
    [Exactly([[math.nan], [math.inf], [-math.inf], [0.0], [2.0], [-2.0]]), Exactly([math.nan, math.inf, 0, 2, -3])],
)
WITH_NAN = ([Exactly([[[1, math.nan, 3], [-math.inf, 2, 2]], [[0, 0, 0], [math.inf, -1, 5]]])],)
NO_BROADCAST = (([(2, 3), (3, 2)], hy.ShapeError),)
POSITIVE = (0.2, 3)


def F(lib):
    return lib.nn.functional


def unary(name, **options):
    return Op(name, lambda lib, x: getattr(lib, name)(x), ONE, **{"special": EDGES, **options})


def binary(name, **options):
    defaults = {"special": EDGE_PAIRS, "errors": NO_BROADCAST, "dtypes": NUMBERS}
    return Op(name, lambda lib, a, b: getattr(lib, name)(a, b), TWO, **{**defaults, **options})


def activation(name, label="", special=FINITE_EDGES, **arguments):
    return Op(name + label, lambda lib, x: getattr(F(lib), name)(x, **arguments), ONE, special=special)


def reduction(name, *dims, **options):
    def reduce(lib, x):
        results = [getattr(lib, name)(x, dim, keepdim=dim == 1) for dim in dims]
        return tuple(part for result in results for part in listed(result))

    return Op(name, reduce, CUBES, **options)


def assigned(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def through_views(lib, x, y):
    x = x * 1
    row = x[1]
    x[y.argmax()][1:] *= 3
    x.t()[0].mul_(y)
    x[:, 1:].add_(2)
    return x, row * row


def convolution(name, samples, function="conv2d", errors=(), **arguments):
    return Op(name, lambda lib, *tensors: getattr(F(lib), function)(*tensors, **arguments), samples, errors=errors)


def pooling(name, function, *arguments, samples=IMAGES, special=(), **options):
    return Op(name, lambda lib, x: getattr(F(lib), function)(x, *arguments, **options), samples, special=special)


def attention(name, masks=None, **arguments):
    sizes = [(1, 2, 3, 4, 2), (2, 3, 17, 17, 16), (1, 2, 5, 70, 9)]
    samples = [
        [(b, h, n, d), (b, h, m, d), (b, h, m, d), *([masks((b, 1, n, m))] if masks else [])] for b, h, n, m, d in sizes
    ]
    return Op(name, lambda lib, *x: F(lib).scaled_dot_product_attention(*x, **arguments), samples, slack=4)


def loss(name, samples=None, label="", domain=(-3, 3), errors=(), **arguments):
    def reduced(lib, *tensors):
        return tuple(getattr(F(lib), name)(*tensors, reduction=how, **arguments) for how in ("mean", "sum", "none"))

    return Op(name + label, reduced, samples or [[(2, 3), (2, 3)], [(33,), (33,)]], domain=domain, errors=errors)


def einsum(equation, *shapes):
    return Op(f"einsum {equation}", lambda lib, *tensors: lib.einsum(equation, *tensors), [list(shapes)])


def svd(lib, x):
    """Singular vectors have no fixed sign, so look at them in pairs."""
    u, s, vh = lib.linalg.svd(x, full_matrices=False)
    return s, u @ vh, (u * u), (vh * vh), lib.linalg.svdvals(x), lib.linalg.vector_norm(x, 1), lib.linalg.norm(x)


CLASSES = [[(3, 4), Index((3,), 4)], [(9, 17), Index((9,), 17)], [(2, 5, 3), Index((2, 3), 5)], [(4,), Index((), 4)]]
WEIGHTED_CLASSES = [[(4, 3), Exactly([0, 2, 1, 2], "int64"), Exactly([0.5, 2, 1])]]
BAD_CLASSES = (
    ([(2, 3), Exactly([0, 3], "int64")], IndexError),
    ([(2, 3), Exactly([0, -1], "int64")], IndexError),
    ([(2, 3), Index((3,), 3)], hy.ShapeError),
)

# fmt: off
OPS = [
    # Pointwise
    *(unary(name) for name in ("exp", "expm1", "tanh", "erf", "sigmoid", "atan", "floor", "ceil", "round", "trunc")),
    *(unary(name, special=FINITE_EDGES) for name in ("sin", "cos")),
    unary("tan", domain=(-1.3, 1.3), special=()),
    *(unary(name, domain=POSITIVE) for name in ("log", "log2", "log10", "log1p", "sqrt", "rsqrt", "reciprocal")),
    *(unary(name, dtypes=NUMBERS) for name in ("neg", "abs", "square", "relu", "sign", "clone")),
    *(unary(name, dtypes=NUMBERS, differentiable=False) for name in ("isnan", "isinf", "isfinite", "logical_not")),
    unary("nan_to_num"),
    unary("bitwise_not", dtypes=(*INTEGERS, "bool"), differentiable=False),
    *(binary(name, dtypes=ANY) for name in ("add", "mul", "maximum", "minimum")),
    binary("sub"),
    *(binary(name, domain=POSITIVE) for name in ("div", "pow")),
    *(binary(name, domain=POSITIVE, special=(), slack=4) for name in ("fmod", "remainder")),
    binary("floor_divide", domain=POSITIVE, special=(), differentiable=False),
    Op("signed division", lambda lib, a, b: (a // b, a % b, lib.fmod(a, b), lib.div(a, b, rounding_mode="trunc")),
       [[Exactly([[-7], [7], [-6], [0]]), Exactly([2, -2, 3])]], ("float32", "int64", "int32"), differentiable=False),
    *(binary(name, dtypes=ANY, differentiable=False) for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    *(binary(name, differentiable=False) for name in ("logical_and", "logical_or", "isclose")),
    *(binary(f"bitwise_{name}", dtypes=(*INTEGERS, "bool"), differentiable=False) for name in ("and", "or", "xor")),
    Op("shifts", lambda lib, x: (x << 2, x >> 1), ONE, INTEGERS, differentiable=False),
    Op("scalars", lambda lib, x: (2 - x * 3, x / 4 + 0.5, x**2, x**3, 2.0**x), ONE, ("float32", "float64", "int64")),
    Op("casts", lambda lib, x: (x.int(), x.long(), x.float(), x.bool()), ONE, ANY, differentiable=False),
    Op("clamp", lambda lib, x: (x.clamp(-1, 2), x.clamp(min=0), x.clamp(max=0.5)), ONE, special=EDGES),
    Op("clamp by tensors", lambda lib, x, low: x.clamp(min=low), TWO, special=EDGE_PAIRS),
    Op("where", lambda lib, c, a, b: lib.where(c, a, b), [[Mask((2, 3)), (2, 3), (3,)], [Mask((5, 1)), (), (33,)]], ANY),
    Op("masked_fill", lambda lib, x, m: x.masked_fill(m, 7), [[(2, 3), Mask((3,))], [(4, 17), Mask((4, 1))]], NUMBERS),
    Op("lerp and addcmul", lambda lib, a, b: (a.lerp(b, 0.3), a.lerp(b, 0.8), a.addcmul(a, b, value=2), a.addcdiv(a, b + 4)), TWO),
    *(activation(name) for name in ("silu", "gelu", "elu", "softplus", "logsigmoid")),
    *(activation(name, special=EDGES) for name in ("leaky_relu", "relu6", "hardtanh")),
    activation("gelu", " tanh", approximate="tanh"),
    # Reductions
    reduction("sum", 0, 1, -1, (0, 2), (0, 1, 2), dtypes=ANY, special=WITH_NAN, slack=4),
    reduction("mean", 0, 1, -1, (0, 2), special=WITH_NAN, slack=4),
    reduction("prod", 1, -1, domain=(0.5, 1.5), special=([Exactly([[[0, 2, 3], [0, 0, 4]]])],)),
    *(reduction(name, 0, 1, -1, (0, 2), slack=4) for name in ("var", "std", "logsumexp")),
    *(reduction(name, 0, 1, -1, (0, 2), dtypes=NUMBERS, special=WITH_NAN) for name in ("amax", "amin")),
    *(reduction(name, 0, 1, -1, dtypes=NUMBERS, special=WITH_NAN, errors=(([(2, 0, 3)], hy.ShapeError),))
      for name in ("max", "min")),
    *(reduction(name, 0, 1, -1, None, dtypes=NUMBERS, special=WITH_NAN, differentiable=False)
      for name in ("argmax", "argmin")),
    *(reduction(name, 0, 1, -1, dtypes=("bool", "float32"), differentiable=False) for name in ("any", "all")),
    Op("whole", lambda lib, x: (x.sum(), x.mean(), x.max(), x.min(), x.var(), x.std(correction=0)), CUBES, slack=8),
    Op("empty sum", lambda lib, x: (x.sum(), x.sum(0), x.sum(1), x.mean(0)), [[(2, 3)], [(0, 3)]]),
    Op("norm", lambda lib, x: (x.norm(), x.norm(1, 1), x.norm(3, -1, True), x.norm(math.inf, (0, 2))), CUBES),
    Op("cumsum", lambda lib, x: (x.cumsum(0), x.cumsum(-1)), CUBES, NUMBERS),
    Op("sort", lambda lib, x: (*x.sort(dim=-1, stable=True), *x.sort(dim=0, descending=True, stable=True)), CUBES,
       NUMBERS, special=WITH_NAN),
    Op("topk", lambda lib, x: (*x.topk(2), *x.topk(1, 0, largest=False)), CUBES, errors=(([(2, 1)], hy.ShapeError),)),
    *(Op(name, lambda lib, x, name=name: (getattr(lib, name)(x, -1), getattr(lib, name)(x, 0)), [*ROWS, [(0, 3)]],
         special=([Exactly([[1000, 0, -1000], [-math.inf, 1, 2]])],)) for name in ("softmax", "log_softmax")),
    # Shapes
    Op("reshape", lambda lib, x: (x.reshape(-1), x.flatten(1), x.transpose(0, 2).reshape(-1, x.shape[0])), CUBES, ANY),
    Op("permute", lambda lib, x: (x.permute(2, 0, 1), x.mT.contiguous(), x.movedim(0, -1) + 1), CUBES, NUMBERS),
    Op("expand", lambda lib, x: (x.unsqueeze(1).expand(-1, 3, -1), x.repeat(2, 1, 2), x[:1].squeeze(0)), ROWS),
    Op("flip and roll", lambda lib, x: (x.flip(0, 2), x.roll(2, -1), x.roll((1, -1), (0, 1)), x.roll(5)), CUBES),
    Op("repeat_interleave", lambda lib, x: (x.repeat_interleave(2, 1), x.repeat_interleave(3)), ROWS),
    Op("unfold", lambda lib, x: (x.unfold(2, 3, 1), x.unfold(2, 2, 2), x.unfold(1, 2, 3)), CUBES),
    Op("cat", lambda lib, a, b: lib.cat([a, b, a], 1), [[(2, 3), (2, 1)], [(3, 17), (3, 0)], [(2, 16, 3), (2, 5, 3)]],
       ANY, errors=(([(2, 3), (3, 2)], hy.ShapeError),)),
    Op("stack", lambda lib, a, b: (lib.stack([a, b]), lib.stack([a, b], -1)), [[(2, 3), (2, 3)], [(), ()]]),
    Op("split", lambda lib, x: (*x.split(3, 2), *x.chunk(2, 1), *x.split([1, x.shape[0] - 1])), CUBES),
    Op("split and use all", lambda lib, x: sum(n * part for n, part in enumerate(x.unbind(1), 1)), CUBES),
    Op("triangles", lambda lib, x: (x.tril(), x.triu(1), x.tril(-2)), CUBES, ANY),
    Op("diagonals", lambda lib, x: (x.diagonal(), x.diagonal(1, 1, 2), x[0].diag(-1), x[0, 0].diag(1)), CUBES),
    Op("pad", lambda lib, x: (F(lib).pad(x, (1, 2)), F(lib).pad(x, (-1, 3, 2, 0), value=5)), IMAGES, NUMBERS),
    *(Op(f"pad {mode}", lambda lib, x, mode=mode: F(lib).pad(x, (2, 1, 0, 3), mode), IMAGES)
      for mode in ("reflect", "replicate", "circular")),
    Op("factories", lambda lib, x: (x + lib.arange(x.shape[1]), lib.ones_like(x), lib.eye(x.shape[0]),
                                    lib.linspace(0, 1, 5), lib.full((2,), 3), x.new_zeros(3)), ROWS,
       differentiable=False),
    # Indexing
    Op("slices", lambda lib, x: (x[1], x[-1, :, 1:3], x[..., ::2], x[None, :, -1, None], x[5:2], x[:, :99]), CUBES, ANY),
    Op("integer index", lambda lib, x, i: (x[i], x[:, i], x[i, :, i], x[:, i, i]),
       [[(2, 3, 4), Index((3,), 2, -2)], [(9, 5, 17), Index((2, 6), 5, -5)]], NUMBERS,
       errors=(([(2, 3, 4), Exactly([10**9], "int64")], IndexError), ([(2, 3, 4), Exactly([-3], "int64")], IndexError))),
    Op("boolean index", lambda lib, x, m: (x[m], x[:, m[0]], x[m.any(1)]), [[(3, 4), Mask((3, 4))]], compiles=False),
    Op("index_select", lambda lib, x, i: x.index_select(1, i), [[(2, 3), Index((4,), 3)], [(5, 9, 17), Index((20,), 9)]]),
    Op("gather", lambda lib, x, i: (x.gather(0, i), x.gather(1, i)),
       [[(3, 3), Index((2, 3), 3)], [(17, 20), Index((17, 9), 17)]], NUMBERS,
       errors=(([(2, 2), Exactly([[-1]], "int64")], IndexError),)),
    Op("scatter", lambda lib, x, i, s: (x.scatter(1, i, s), x.scatter(1, i, 2.0)),
       [[(2, 3), Exactly([[2, 0], [1, 2]], "int64"), (2, 2)]]),
    Op("scatter_add", lambda lib, x, i, s: x.scatter_add(0, i, s),
       [[(2, 3), Index((4, 3), 2), (4, 3)], [(5, 17), Index((33, 17), 5), (33, 17)]]),
    Op("assign slices", lambda lib, x, y: assigned(x, (slice(1, None), slice(None, None, 2)), y),
       [[(3, 4), (2,)], [(5, 33), (4, 17)]], NUMBERS),
    Op("assign by index", lambda lib, x, i, y: assigned(x, i, y), [[(4, 3), Exactly([2, -1], "int64"), (2, 3)]]),
    Op("assign by mask", lambda lib, x: assigned(x, x > 0, 0.5), ROWS),
    Op("write through views", through_views, [[(2, 3), (2,)], [(5, 17), (5,)]]),
    Op("embedding", lambda lib, i, w: F(lib).embedding(i, w), [[Index((2, 3), 4), (4, 2)], [Index((33,), 9), (9, 17)]],
       errors=(([Exactly([-1], "int64"), (4, 2)], IndexError), ([Exactly([10**9], "int64"), (4, 2)], IndexError))),
    Op("one_hot", lambda lib, i: F(lib).one_hot(i, 5), [[Index((2, 3), 5)]], ("int64",), differentiable=False,
       errors=(([Exactly([-1], "int64")], IndexError), ([Exactly([5], "int64")], IndexError))),
    # Products
    Op("matmul", lambda lib, a, b: a @ b,
       [[(2, 3), (3, 4)], [(1, 17), (17, 65)], [(7, 64), (64, 15)], [(13, 5), (5, 129)], [(0, 3), (3, 2)],
        [(2, 0), (0, 3)], [(2, 3, 5), (5, 4)], [(2, 1, 7, 9), (3, 9, 17)], [(5,), (2, 5, 3)], [(3, 5), (5,)]],
       (*FLOATS, "int64"), errors=(([(2, 3), (2, 3)], hy.ShapeError),)),
    Op("matmul transposed", lambda lib, a, b: a.mT @ b.mT, [[(3, 2), (4, 3)], [(2, 33, 7), (2, 17, 33)]]),
    Op("dot and outer", lambda lib, a, b: (lib.dot(a, b), lib.outer(a, b)), [[(3,), (3,)], [(33,), (33,)]], slack=4),
    Op("products of fixed rank", lambda lib, a, b: (a.bmm(b), a[0].mm(b[1]), a[1].mv(b[0, :, 0])), [[(2, 2, 3), (2, 3, 4)]]),
    Op("linear", lambda lib, *x: F(lib).linear(*x), [[(2, 3), (4, 3), (4,)], [(2, 7, 33), (17, 33)], [(5,), (3, 5), (3,)]]),
    einsum("ij,jk", (2, 3), (3, 4)),
    einsum("bhqd,bhkd->bqhk", (2, 3, 4, 5), (2, 1, 2, 5)),
    einsum("...ii->...i", (2, 3, 3)),
    einsum("i,ij,j->", (3,), (3, 4), (4,)),
    einsum("...a,b...->ba...", (2, 1, 3), (4, 2)),
    einsum("ijk->kj", (2, 3, 4)),
    Op("inv and solve", lambda lib, x, b: (lib.linalg.inv(x + 9 * lib.eye(3)), lib.linalg.solve(x + 9 * lib.eye(3), b)),
       [[(3, 3), (3,)], [(2, 3, 3), (2, 3, 4)]], compiles=False),
    Op("svd", svd, [[(4, 3)], [(2, 3, 5)], [(3, 3)]], compiles=False, slack=30),
    # Convolution and pooling
    convolution("conv2d", [[(1, 2, 4, 3), (2, 2, 3, 2), (2,)], [(2, 3, 9, 8), (17, 3, 3, 3)],
                           [(1, 16, 7, 7), (65, 16, 1, 1), (65,)], [(0, 2, 4, 4), (3, 2, 3, 3)], [(2, 5, 5), (3, 2, 3, 3)]],
                padding=1, errors=(([(1, 3, 5, 5), (4, 2, 3, 3)], hy.ShapeError), ([(1, 2, 1, 1), (4, 2, 5, 5)], hy.ShapeError))),
    convolution("conv2d strided", [[(1, 2, 5, 6), (2, 2, 2, 3)], [(2, 5, 11, 12), (18, 5, 3, 3), (18,)]],
                stride=(2, 3), padding=(0, 2), dilation=(2, 1)),
    convolution("conv2d same", [[(1, 1, 4, 4), (2, 1, 3, 5)]], padding="same"),
    convolution("conv2d grouped", [[(1, 4, 3, 3), (2, 2, 2, 2)], [(2, 6, 7, 7), (34, 3, 3, 3), (34,)]], groups=2),
    convolution("conv2d depthwise", [[(1, 17, 2, 2), (17, 1, 2, 2)], [(2, 17, 8, 9), (17, 1, 3, 3), (17,)]],
                groups=17, padding=1, stride=2),
    convolution("conv1d", [[(1, 2, 6), (3, 2, 3), (3,)], [(2, 5, 33), (17, 5, 4)]], "conv1d", stride=2, padding=1),
    convolution("conv_transpose2d", [[(1, 2, 2, 3), (2, 2, 3, 2), (2,)], [(2, 5, 4, 4), (5, 17, 4, 4)]],
                "conv_transpose2d", stride=2, padding=1, output_padding=(1, 0)),
    convolution("conv_transpose2d grouped", [[(1, 4, 3, 3), (4, 1, 2, 3), (2,)]], "conv_transpose2d",
                groups=2, dilation=2, padding=(0, 3)),
    convolution("conv_transpose1d", [[(2, 2, 3), (2, 3, 2)]], "conv_transpose1d", stride=3),
    pooling("max_pool2d", "max_pool2d", 2, special=([Exactly([[[[1, 1, math.nan, 0], [1, 0, 2, 0]]]])],)),
    pooling("max_pool2d overlapping", "max_pool2d", 3, 2, 1, ceil_mode=True),
    pooling("max_pool1d", "max_pool1d", 2, 1, dilation=2, samples=CUBES),
    pooling("avg_pool2d", "avg_pool2d", 2),
    pooling("avg_pool2d padded", "avg_pool2d", 3, 2, 1, ceil_mode=True),
    pooling("avg_pool1d", "avg_pool1d", 3, 2, 1, count_include_pad=False, samples=CUBES),
    *(pooling(f"{name} {size}", name, size) for name in ("adaptive_avg_pool2d", "adaptive_max_pool2d")
      for size in (1, (3, 2), (None, 3))),
    # Norms and attention
    Op("layer_norm", lambda lib, x, w, b: F(lib).layer_norm(x, w.shape, w, b),
       [[(2, 4), (4,), (4,)], [(5, 17), (17,), (17,)], [(2, 3, 64), (3, 64), (3, 64)], [(0, 4), (4,), (4,)]], slack=4,
       errors=(([(2, 4), (3,), (3,)], hy.ShapeError),)),
    Op("rms_norm", lambda lib, x, w: F(lib).rms_norm(x, w.shape, w), [[(2, 4), (4,)], [(2, 5, 33), (33,)]]),
    Op("group_norm", lambda lib, x, w, b: F(lib).group_norm(x, 2, w, b),
       [[(2, 4, 3), (4,), (4,)], [(3, 6, 5, 7), (6,), (6,)]], slack=4),
    Op("batch_norm", lambda lib, x, w, b: F(lib).batch_norm(x, None, None, w, b, True),
       [[(4, 3), (3,), (3,)], [(3, 17, 4, 5), (17,), (17,)]], slack=4, errors=(([(1, 3), (3,), (3,)], hy.ShapeError),)),
    Op("batch_norm eval", lambda lib, x, w, b: F(lib).batch_norm(x, lib.ones_like(w), lib.full_like(w, 3), w, b),
       [[(2, 3), (3,), (3,)], [(3, 17, 4, 5), (17,), (17,)]]),
    Op("distances", lambda lib, a, b: (F(lib).normalize(a), F(lib).cosine_similarity(a, b), F(lib).pairwise_distance(a, b)),
       [[(2, 3), (2, 3)], [(5, 33), (1, 33)]]),
    attention("attention"),
    attention("attention causal", is_causal=True, scale=0.3),
    attention("attention boolean mask", Mask),
    attention("attention additive mask", tuple),
    Op("attention grouped", lambda lib, *x: F(lib).scaled_dot_product_attention(*x, enable_gqa=True),
       [[(1, 4, 2, 3), (1, 2, 3, 3), (1, 2, 3, 3)]], slack=4),
    # Losses
    loss("mse_loss", errors=(([(3, 1), (3,)], hy.ShapeError),)),
    loss("l1_loss"),
    loss("huber_loss", delta=1.5),
    loss("smooth_l1_loss", beta=0.7),
    loss("binary_cross_entropy", domain=(0.05, 0.95)),
    loss("binary_cross_entropy_with_logits"),
    loss("kl_div", domain=POSITIVE),
    loss("nll_loss", CLASSES, errors=BAD_CLASSES),
    loss("cross_entropy", CLASSES, errors=BAD_CLASSES),
    loss("cross_entropy", CLASSES[:3] + WEIGHTED_CLASSES, " smoothed", label_smoothing=0.2, ignore_index=1),
    loss("cross_entropy", [[(2, 3), (2, 3)], [(2, 3, 4), (2, 3, 4), Exactly([0.5, 2, 1])]], " of probabilities",
         domain=(0, 1), label_smoothing=0.1),
]
# fmt: on

BY_NAME = {op.name: op for op in OPS}
assert len(BY_NAME) == len(OPS), "names must be distinct"
