"""What the rewrites and the fuser make of a graph."""

import math
import time
from dataclasses import replace

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph.verify import verify
from hybrid.ir.kernel.kernels import Attention, Contraction
from hybrid.ir.ops.primitives import SLOW_OPS
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.buffers import overwritten
from hybrid.ir.plan.fusion import fuse
from hybrid.nn import functional as F
from tests.compiler.guarded import assert_close, normal, run_guarded, workspace_bytes


def checked(function, *arrays, **options):
    """The compiled function, once it agrees with eager execution."""
    program = hy.compile(function, *arrays, **options)
    expected = function(*map(hy.tensor, arrays))
    for actual, wanted in zip(
        run_guarded(program, *arrays), expected if isinstance(expected, tuple) else [expected], strict=True
    ):
        assert_close(actual, wanted)
    return program


def lowered_ops(function, *arrays):
    graph = lower(hy.trace(function, *arrays), lambda name, graph: verify(graph))
    return [node.op for node in graph.nodes if node.kind != "source"]


def with_statistics(norm):
    with hy.no_grad():
        for tensor in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.copy_(hy.rand(norm.num_features) + 0.5)
    return norm.eval()


def test_a_small_network_is_four_kernels():
    model = nn.Sequential(nn.Linear(20, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 10), nn.Softmax(-1))
    assert len(checked(model, normal(3, 20), dynamic=[{0: "batch"}]).kernels) == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ((x * 2 + 1).tanh() * x).abs().neg().exp(),
        lambda x: x.T.reshape(4, 2, 32)[:, 1, ::2].exp() + 1,
        lambda x: (x * 3).softmax(-1) * x,
        lambda x: F.layer_norm(x + x.flip(0), [32]).relu(),
        lambda x: (x - x.mean(-1, True)) / (((x - x.mean(-1, True)) ** 2).mean(-1, True) + 1e-5).sqrt(),
        lambda x: x * (x.pow(2).mean(-1, True) + 1e-6).rsqrt(),
        lambda x: (lambda y: 0.5 * y * (1 + hy.erf(y / math.sqrt(2))) + x)(x @ hy.ones(32, 32)),
        lambda x: (x @ hy.ones(32, 32)).view(8, 2, 16).transpose(0, 1).relu(),
        lambda x: (x + 1, (x + 1) * 2),
    ],
    ids=[
        "chain",
        "views",
        "softmax",
        "layer norm",
        "spelled-out norm",
        "rms norm",
        "gelu epilogue",
        "heads",
        "two outputs",
    ],
)
def test_is_one_kernel(function):
    assert len(checked(function, normal(8, 32)).kernels) == 1


@pytest.mark.parametrize(
    ("spelled_out", "function"),
    [
        (
            lambda x: (c := x - x.mean(-1, True)) / ((c**2).mean(-1, True) + 1e-5).sqrt(),
            lambda x: F.layer_norm(x, [32]),
        ),
        (lambda x: x / (x.pow(2).mean(-1, True) + 1e-5) ** 0.5, lambda x: F.rms_norm(x, [32], eps=1e-5)),
        (lambda x: x * (hy.erf(x / math.sqrt(2)) + 1) * 0.5, F.gelu),
    ],
    ids=["layer norm", "rms norm", "gelu"],
)
def test_a_spelled_out_form_needs_no_more_slow_operations_than_the_function(spelled_out, function):
    def slow_per_element(function):
        (step,) = checked(function, normal(8, 32)).kernels
        last = (*step.kernel.anchor.axes, *step.kernel.anchor.inner)[-1]
        return [each.op for each in step.kernel.expressions if each.op in SLOW_OPS and last in each.variables]

    assert slow_per_element(spelled_out) == slow_per_element(function)


def test_constants_fold_and_repeated_and_dead_work_goes():
    weight = hy.rand(4)

    def function(x):
        x.log()
        return x.exp() * (weight.sqrt() + 1) + x.exp()

    assert lowered_ops(function, normal(4)) == ["exp", "mul", "add"]


def test_neutral_operations_go_but_only_exact_ones():
    assert lowered_ops(
        lambda x: ((x * 1 / 1 - 0) ** 1).T.T.reshape(6).reshape(2, 3).neg().neg().exp(), normal(2, 3)
    ) == ["exp"]
    x = np.array([-0.0, np.inf, -np.inf, np.nan], np.float32)
    checked(lambda x: (1 / (x + 0), x * 0, x - x, x**0.5, x**-0.5), x)


def test_batch_norm_folds_into_the_weights():
    linear = nn.Sequential(nn.Linear(5, 8), with_statistics(nn.BatchNorm1d(8)))
    assert lowered_ops(linear, normal(2, 5)) == ["matmul", "add"]
    checked(linear, normal(2, 5))
    conv = nn.Sequential(nn.Conv2d(12, 8, 3), with_statistics(nn.BatchNorm2d(8)))
    assert lowered_ops(conv, normal(2, 12, 5, 5)) == ["permute", "conv", "add", "permute"]
    checked(conv, normal(2, 12, 5, 5))


def test_a_shift_that_rounds_does_not_fold_away():
    weight = hy.rand(5, 8) * 10
    checked(lambda x: x @ weight + 1.5 * 2**23 - 1.5 * 2**23, normal(2, 5))


def test_folding_leaves_another_call_of_the_convolution_alone():
    conv, norm = nn.Conv2d(12, 8, 3), with_statistics(nn.BatchNorm2d(8))
    checked(lambda x, y: (norm(conv(x)), conv(y)), normal(2, 12, 5, 5), normal(1, 12, 5, 5))
    checked(lambda x: (norm(conv(x)), conv(x)), normal(2, 12, 5, 5))


def test_no_transposes_remain_between_convolutions():
    first, left, right = (
        nn.Conv2d(16, 16, 1),
        nn.Conv2d(16, 16, 3, 1, 1, groups=16),
        nn.Conv2d(16, 16, (1, 3), 1, (0, 1)),
    )
    last, norm = nn.Conv2d(32, 16, 1), with_statistics(nn.BatchNorm2d(16))

    def block(x):
        x = F.max_pool2d(norm(first(x)).relu(), 3, 2, 1)
        return (last(hy.cat([left(x).relu(), F.silu(right(x))], 1)) + x).relu().mean((2, 3))

    assert lowered_ops(block, normal(2, 16, 9, 9)).count("permute") == 1
    # The input's transpose, four convolutions and two poolings: the concatenation costs nothing.
    assert len(checked(block, normal(2, 16, 9, 9), dynamic=[{0: "batch"}]).kernels) == 7


def by_hand(scores):
    weights = (scores - scores.amax(-1, True)).exp()
    return weights / weights.sum(-1, True)


def zero_if_nan(weights):
    return hy.where(weights.isnan(), 0, weights)


SPELLINGS = {
    "function": lambda q, k, v, keep: F.scaled_dot_product_attention(q, k, v, keep),
    "scaled operands": lambda q, k, v, keep: ((q * 0.5) @ (k.mT * 0.5) + (1 - keep.float()) * -1e4).softmax(-1) @ v,
    "masked fill": lambda q, k, v, keep: (q @ k.mT / 4).masked_fill(~keep, -math.inf).softmax(-1) @ v,
    "nan filter": lambda q, k, v, keep: zero_if_nan((q @ k.mT).masked_fill(~keep, -math.inf).softmax(-1)) @ v,
    "soft cap by hand": lambda q, k, v, keep: by_hand(hy.where(keep, (q @ k.mT / 9).tanh() * 9, -1e9)) @ v,
    "flat batch": lambda q, k, v, keep: (
        ((q.flatten(0, 1) @ k.flatten(0, 1).mT).view(2, 3, 5, 5) + keep).softmax(-1).flatten(0, 1) @ v.flatten(0, 1)
    ),
    "grouped queries": lambda q, k, v, keep: (q @ k[:, :1].expand(-1, 3, -1, -1).mT).softmax(-1) @ v[:, :1],
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_is_recognised_and_keeps_its_spellings_result(spelling):
    keep = normal(2, 1, 5, 5) > 0
    keep[0, 0, 2] = False  # zeros, NaN or the plain mean, depending on the spelling
    program = checked(SPELLINGS[spelling], *(normal(2, 3, 5, 16, seed=n) for n in range(3)), keep)
    anchors = [type(step.kernel.anchor) for step in program.kernels]
    assert (anchors.count(Attention), anchors.count(Contraction)) == (1, 0)


def test_attention_whose_weights_are_also_returned_stays_right():
    checked(
        lambda q, v: (lambda weights: (weights @ v, weights))((q @ q.mT).softmax(-1)), normal(2, 5, 4), normal(2, 5, 3)
    )


def test_attention_never_stores_the_scores():
    def attention(x, padding):
        causal = hy.arange(x.shape[1])[:, None] >= hy.arange(x.shape[1])
        return F.scaled_dot_product_attention(x, x, x, causal & padding[:, None])

    program = checked(attention, normal(1, 9, 16), np.ones((1, 9), bool), dynamic=[{1: "length"}] * 2)
    length = 20_000
    assert workspace_bytes(program, (1, length, 16), (1, length)) < length * length / 10


def test_equal_layers_share_a_kernel_and_the_arena_is_reused():
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.Tanh())))
    program = checked(model, normal(4096, 64), threads=1)
    assert len({step.kernel.digest for step in program.kernels}) == 1
    (one,) = {evaluate(node.type.nbytes, {}) for node in program._executable.plan.lifetimes}
    assert workspace_bytes(program, (4096, 64)) < 2.2 * one


@pytest.mark.parametrize(
    ("middle", "overwrites"),
    [(lambda y: y.softmax(-1), True), (lambda y: y.softmax(-1) + y.flip(0), False), (lambda y: y - y[:1], False)],
    ids=["own row", "another row", "the first row"],
)
def test_a_result_goes_over_an_operand_only_if_no_other_point_reads_it(middle, overwrites):
    weight = hy.tensor(normal(13, 13))
    program = checked(lambda x: middle(x @ weight) @ weight, normal(9, 13))
    plan = program._executable.plan
    assert (len(plan.lifetimes), len(overwritten(plan))) == (2, overwrites)


def test_the_fuser_says_why_it_stopped():
    weight = hy.rand(8, 8)
    first, second = hy.compile(lambda x: x.exp() @ weight, normal(8, 8)).kernels
    assert "matmul" in next(iter(first.reasons.values()))
    assert "output" in next(iter(second.reasons.values()))


def test_the_verifier_finds_planted_faults():
    graph = hy.trace(lambda x, y: (x + y).exp(), normal(3), normal(3), dynamic=[{0: "a"}, {0: "b"}])
    x, y, total, result = graph.nodes
    assert "%2: float32[a] = add(%0, %1)" in repr(graph)
    lying = replace(result, type=TensorType(hy.float32, (7,)))
    for broken, message in [
        (replace(graph, nodes=(x, y, result, total)), "before an operand"),
        (replace(graph, nodes=(x, y, total, lying), results=(lying,)), r"claims float32\[7\]"),
        (replace(graph, nodes=(x, y, total)), "an output is not"),
        (replace(graph, conditions={}), "lacks the check"),
    ]:
        with pytest.raises(hy.FormatError, match=message):
            verify(broken)


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        lambda x, w: (x * 0.5).tanh(),
        lambda x, w: x + (x @ w).relu() * 1e-4,
        lambda x, w: x.T.flip(0),
        lambda x, w: x - x.mean(1, True),
    ],
    ids=["pointwise", "layers", "views", "reductions"],
)
def test_planning_time_is_linear_in_the_graph(step, frozen_heap):
    def chain(length):
        def function(x, w):
            for _ in range(length):
                x = step(x, w)
            return x

        return function

    def seconds(length):
        start = time.process_time()
        fuse(lower(hy.trace(chain(length), normal(8, 8), normal(8, 8))))
        return time.process_time() - start

    assert seconds(4000) < 25 * min(seconds(400), seconds(400))
    checked(chain(500), normal(8, 8), normal(8, 8))


def test_a_constant_of_one_element_on_the_left_of_a_contraction():
    checked(lambda x: hy.full((1, 1), 2.0) @ x, normal(1, 5))
    checked(lambda x: hy.full((), 2.0).expand(3, 4) @ x, normal(4, 5))
    checked(lambda w: F.conv2d(hy.full((1, 1, 1, 1), 2.0), w, padding=1), normal(4, 1, 3, 1))


@pytest.mark.parametrize("crop", [slice(2, None), slice(1, -1), slice(None, -2), slice(-3, 0, -1)])
def test_a_dynamic_axis_is_cropped_many_times(crop):
    def function(x):
        for _ in range(24):
            x = x[crop]
        return x

    program = checked(function, normal(90), dynamic=[{0: "length"}])
    for length in (0, 5, 48, 49, 73):
        assert_close(*run_guarded(program, normal(length)), function(normal(length)))


def test_a_copy_made_for_one_convolution_leaves_another_its_strides():
    weight = hy.tensor(normal(16, 16, 3, 3))

    def function(x):
        return tuple(F.conv2d(y.permute(0, 3, 1, 2), weight, padding=1) for y in (x.flip(3).flip(3), x.flip(3)))

    checked(function, normal(1, 12, 12, 16))


@pytest.mark.parametrize("length", [30, 31, 32])
def test_attention_with_long_work_on_its_scores(length):
    def function(query, key, value):
        scores = query @ key.T
        for _ in range(length):
            scores = scores * 1.01
        return scores.softmax(-1).reshape(1, 5, 6) @ value

    checked(function, normal(5, 4), normal(6, 4), normal(6, 3))


@pytest.mark.parametrize("table", [lambda x: x[:0], lambda x: hy.tensor([2.0]), lambda x: hy.ones(5000)])
def test_an_index_is_checked_even_if_the_value_needs_none(table):
    program = hy.compile(lambda x, index: table(x)[index], normal(3), np.array([0]))
    with pytest.raises(IndexError):
        program(normal(3), np.array([5000]))
