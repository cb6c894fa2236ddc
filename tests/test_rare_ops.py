"""Each row of the lighter table against PyTorch, eagerly and compiled."""

import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import hybrid as hy
from hybrid import catalog
from tests.rare_ops import OPERANDS, ROWS, coo

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def flattened(value):
    return [each for part in value for each in flattened(part)] if isinstance(value, tuple | list) else [value]


class Row:
    def __init__(self, text):
        self.flat = text.startswith("flat ")
        self.code = compile(re.sub("^(flat|host) ", "", text), "<row>", "eval")
        self.names = [name for name in OPERANDS if re.search(rf"(?<![\w.']){name}\b(?!=)", text)]

    def tensors(self, lib, dtype, requires_grad=False):
        arrays = [each.astype(dtype) if each.dtype.kind == "f" else each for each in map(OPERANDS.get, self.names)]
        return [lib.tensor(each, requires_grad=requires_grad and each.dtype.kind == "f") for each in arrays]

    def results(self, lib, tensors):
        scope = {"lib": lib, "inf": math.inf, "coo": coo, **dict(zip(self.names, tensors, strict=True))}
        return flattened(eval(self.code, scope))

    def with_gradients(self, lib, tensors):
        """The results, and then each operand's gradient for their sum under fixed weights."""
        results, rng = self.results(lib, tensors), np.random.default_rng(0)
        weights = [lib.tensor(np.asarray(rng.uniform(0.5, 1.5, tuple(each.shape)))).to(each.dtype) for each in results]
        terms = [(y * w).sum() for y, w in zip(results, weights, strict=True) if y.requires_grad]
        leaves = [each for each in tensors if each.requires_grad]
        return [*results, *(lib.autograd.grad(sum(terms), leaves, materialize_grads=True) if terms else ())]


def assert_same(actual, expected, tolerance):
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        ours, theirs = (each.numpy(force=True) for each in pair)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"result {number}"
        rtol = max(tolerance, 1e-4 * (ours.dtype == np.float32))
        np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=rtol / 10, err_msg=f"result {number}")


@pytest.mark.parametrize("text", ROWS, ids=lambda text: text[:50])
def test_values_and_gradients_match_pytorch(text):
    row = Row(text)
    assert_same(*(row.results(lib, row.tensors(lib, "float32")) for lib in (hy, torch)), 1e-4)
    assert_same(*(row.with_gradients(lib, row.tensors(lib, "float64", not row.flat)) for lib in (hy, torch)), 1e-7)


HALF_ROWS = [
    "lib.addcmul(x, x, x, value=0.01), lib.addcdiv(x, x, x / 3e5, value=0.01), lib.lerp(x * -200, x * 200, 0.75)",
    "lib.addmm(x, x, x, alpha=0.01), lib.baddbmm(x, x[None], x[None], beta=0, alpha=0.01)",
    "lib.ldexp(x / 3e5, lib.tensor([20])), lib.special.i0(x / 25), lib.special.i1(x / 25)",
]


@pytest.mark.parametrize("text", HALF_ROWS)
def test_half_precision_overflows_only_if_the_result_does(text):
    results = (Row(text).results(lib, [lib.full((1, 1), 300.0, dtype=lib.float16)]) for lib in (hy, torch))
    assert_same(*results, 2e-3)


def test_nanmean_counts_past_the_largest_half():
    assert hy.ones(70_000, dtype=hy.float16).nanmean() == 1


def test_a_negative_count_of_repeats_is_refused():
    with pytest.raises(hy.ShapeError):
        hy.ones(1).repeat_interleave(-1)


# Inputs at the edge of what a function takes. Those that PyTorch refuses are in `REFUSED`.
CORNERS = [
    "[lib.arange(*a, dtype=t) for a in ((0, 3, 1.5), (0.7, 9.9, 2.6), (0.1, -7.9, -4.0)) for t in (lib.long, lib.int)]",
    "lib.linspace(0.9, 4.9, 6, dtype=lib.int64), lib.logspace(1, 2.2, 2, dtype=lib.int32)",
    "lib.addmm(x[:, :3], holes, y.T, alpha=0).detach(), lib.addr(x, holes[:, 1], v, alpha=0).detach()",
    "lib.addmv(rows, picks.T[:3], rows[:2], beta=2.0, alpha=3.0), lib.addr(mask, mask[:, 0], mask[0], alpha=2)",
    "x.var(correction=None), lib.std_mean(x, 1, correction=None)",
    "k.byte().any(), k.byte().all(0), x.detach().half().angle(), x.long(memory_format=lib.contiguous_format)",
    "lib.normal(x.float(), y.double() * 0).detach()",
    "lib.div(x, ties, rounding_mode='floor'), lib.div(y, ties, rounding_mode='trunc')",
    "x.norm(0) + y.sum(), lib.linalg.vector_norm(ties, -1, 1)",
    "lib.logit(ties[0] / 2)",
    "lib.linalg.matrix_rank(square[..., :2], rtol=tails[[3, 9]].detach()), lib.linalg.pinv(spd, atol=k[:2].to(spd))",
    "lib.linalg.svd(x).Vh[:3].square(), lib.linalg.svd(y.T).U[:, :2].square()",
    "lib.igamma(lib.tensor([1e18, 2e4, inf]), lib.tensor([1e18, 2.01e4, 3]))",
]
REFUSED = [
    "lib.arange(0, 2, 0.5, dtype=lib.int64)", "lib.arange(0, inf)", "lib.bmm(z[:1], z.mT)", "lib.normal(x, -plus)",
    "lib.addbmm(s, z, z[:1].mT)", "x.uniform_(3, 1)", "x.cauchy_(0, 0)", "x.isclose(y, -1)", "v.expand(-1, 4)",
    "x.masked_fill(mask, y)", "x.cov(fweights=plus[0])", "lib.cholesky_solve(u, spd)", "lib.trapezoid(x, v[:2])",
    "lib.searchsorted(v, u, sorter=rows)", "lib.addr(rows, rows, rows, alpha=0.5)",
]  # fmt: skip


@pytest.mark.parametrize("text", CORNERS, ids=lambda text: text[:50])
def test_corners_match_pytorch(text):
    row = Row(text)
    assert_same(*(row.with_gradients(lib, row.tensors(lib, "float64", True)) for lib in (hy, torch)), 1e-7)


@pytest.mark.parametrize("text", REFUSED)
def test_what_pytorch_refuses_is_refused(text):
    row = Row(text)
    for lib, error in ((torch, (RuntimeError, ValueError)), (hy, hy.Error)):
        with pytest.raises(error):
            row.results(lib, row.tensors(lib, "float32"))


def test_cumprod_has_a_gradient_where_factors_after_a_zero_overflow():
    x = hy.tensor([[2, 0, 1e30, 1e30, 1e30], [2, 0, 3, 0, 1e38]], requires_grad=True)
    products = x.cumprod(1)
    assert products.tolist() == [[2, 0, 0, 0, 0]] * 2
    assert hy.autograd.grad(products.sum(), x)[0].tolist() == [[1, math.inf, 0, 0, 0], [1, 8, 0, 0, 0]]


def test_numpy_answers_bytes_with_bools():
    assert np.any(hy.ones(2).byte()).dtype == np.all(hy.ones(2).byte()).dtype == hy.bool


def test_set_grad_enabled_decorates():
    for mode in (False, True):
        with hy.set_grad_enabled(not mode):
            decorated = hy.set_grad_enabled(mode)(hy.is_grad_enabled)
            assert (hy.is_grad_enabled(), decorated(), hy.is_grad_enabled()) == (not mode, mode, not mode)


COMPILED = [text for text in ROWS if not text.startswith("host ")]


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, len(COMPILED), 8))
def test_compiled_rows_match_eager_ones(start):
    rows = [Row(text) for text in COMPILED[start : start + 8]]
    groups = [row.tensors(hy, "float32") for row in rows]

    def results(*tensors):
        rest = iter(tensors)
        return tuple(each for row in rows for each in row.results(hy, [next(rest) for _ in row.names]))

    assert_same(hy.compile(results, *flattened(groups))(*flattened(groups)), results(*flattened(groups)), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["lgamma(wide", "cumprod", "'amax')", "sparse.mm(coo", "x.median", "cholesky(spd),", "cdist"]
)
def test_a_compiled_step_has_the_eager_gradients(name):
    row = Row(next(text for text in ROWS if name in text and not text.startswith("flat")))

    def step(*tensors):
        return row.with_gradients(hy, [x.detach().requires_grad_(x.is_floating_point()) for x in tensors])

    tensors, compiled = row.tensors(hy, "float32"), hy.jit(step)
    for _ in range(2):
        assert_same(compiled(*tensors), step(*tensors), 1e-4)


@pytest.mark.slow
def test_sizes_may_be_dynamic():
    def results(x):
        ordered = x[:, 0].sort().values
        running = x.cumprod(0), x.cummax(0), x.logcumsumexp(0), x.diff(dim=0), x.tensor_split(2)
        return tuple(flattened([running, x.median(0), x.quantile(0.3, 0), hy.searchsorted(ordered, x), hy.cdist(x, x)]))

    program = hy.compile(results, hy.ones(3, 4), dynamic=[{0: "n"}])
    for count in (1, 2, 7):
        x = hy.tensor(OPERANDS["tall"][:count]).float()
        assert_same(program(x), results(x), 1e-4)


def test_each_rarer_function_has_a_row():
    """The rest are in `test_scripts_tensors.py`."""
    others = "binomial poisson can_cast iinfo promote_types result_type is_complex is_nonzero is_floating_point numel"
    others += " typename _assert _standard_gamma"
    assert set(catalog.FUNCTIONS) - set(re.findall(r"\.(\w+)\(", " ".join(ROWS))) == set(others.split())


def test_each_method_in_place_matches_pytorch():
    rows, x, y = np.array([2, 0, 1]), OPERANDS["unit"][:, :3], OPERANDS["plus"][:, :3]
    operands = {
        "addbmm": (y[None], y[None]), "addmm": (y, y), "addmv": (y, y[0]), "addr": (y[0], y[1]), "clamp_max": (0.5,),
        "baddbmm": (y[None], y[None]), "clamp_min": (0.5,), "clip": (0.2, 0.5), "cumprod": (1,), "cumsum": (1,),
        "index_add": (0, rows, y), "index_copy": (0, rows, y), "index_fill": (0, rows[:1], 2), "mvlgamma": (1,),
        "index_reduce": (0, rows, y, "amin"), "masked_scatter": (x > 0.5, y), "put": (rows, y[0]),
        "renorm": (2, 0, 1), "polygamma": (1,), "scatter_reduce": (0, rows[None], y, "sum"),
    }  # fmt: skip
    for name in set(catalog._IN_PLACE.split()) - {"index_put"}:
        start = {"addmv": x[0], "baddbmm": x[None]}.get(name, x)
        whole = name.startswith("bitwise") or name in ("gcd", "lcm")
        start, other = (rows + 4, rows * 2) if whole else (start, y)
        code = getattr(hy.Tensor, name).__wrapped__.__code__
        given = operands.get(name, (other,) * (code.co_argcount == 2 and name != "logit"))
        results = []
        for lib in (hy, torch):
            target = lib.tensor(start)
            arguments = [lib.tensor(each) if isinstance(each, np.ndarray) else each for each in given]
            assert getattr(target, f"{name}_")(*arguments) is target
            results.append(target.numpy())
        np.testing.assert_allclose(*results, rtol=1e-6, err_msg=name)


@pytest.mark.slow
def test_the_coverage_page_is_current():
    """In a process of its own, since importing more of PyTorch adds names to it."""
    root, command = Path(__file__).parent.parent, [sys.executable, "-m", "tests.pytorch_coverage"]
    printed = subprocess.run(command, cwd=root, capture_output=True, text=True, check=True).stdout
    assert printed == (root / "docs" / "pytorch-coverage.md").read_text(encoding="utf-8")
