"""Tracing and calling, with good input and bad."""

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.ir.graph.interpreter import interpret
from hybrid.nn import functional as F
from tests.cases import CASES
from tests.compiler.guarded import ISAS, assert_close, normal, run_guarded


@pytest.mark.parametrize("isa", [ISAS[0], *(pytest.param(isa, marks=pytest.mark.slow) for isa in ISAS[1:])])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_cases_that_others_got_wrong(case, isa):
    case.check(lambda function, *arrays: run_guarded(hy.compile(function, *arrays, isa=isa), *arrays)[0])


@pytest.fixture(scope="module")
def pair():
    return hy.compile(lambda x, scale: (x * scale, x.sum(1)), normal(2, 3), normal(2, 1), dynamic=[{0: "batch"}] * 2)


@pytest.fixture(scope="module")
def double():
    return hy.compile(lambda x: x * 2, normal(2, 3), dynamic=[{0: "batch"}])


def test_inputs_go_by_position_or_name(pair):
    x, scale = normal(5, 3), normal(5, 1)
    assert [str(port) for port in pair.inputs] == ["x: float32[batch, 3]", "scale: float32[batch, 1]"]
    assert [port.name for port in pair.outputs] == ["output0", "output1"]
    for results in (pair(x, scale), pair(x, scale=scale), pair(scale=scale, x=x)):
        assert isinstance(results, tuple)
        np.testing.assert_array_equal(results[0], x * scale)


def test_tensors_give_tensors_and_arrays_give_arrays(double):
    assert type(double(normal(2, 3))) is np.ndarray
    result = double(hy.ones(4, 3, requires_grad=True))
    assert isinstance(result, hy.Tensor)
    assert (result.requires_grad, result.tolist()) == (False, [[2.0] * 3] * 4)


def unaligned(x):
    copy = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 1, np.uint8), 1)
    copy[...] = x
    return copy


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: np.repeat(x, 2, 1)[:, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        unaligned,
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x.astype(np.float64),
        lambda x: x.tolist(),
        lambda x: hy.tensor(x.T.copy()).T,
    ],
    ids=[
        "transposed",
        "sliced",
        "reversed",
        "read-only",
        "unaligned",
        "byte-swapped",
        "float64",
        "list",
        "tensor view",
    ],
)
def test_any_form_of_an_array_gives_the_same_result(double, disguise):
    x = normal(40, 3)
    for _ in range(2):  # the second call knows the signature
        np.testing.assert_array_equal(double(disguise(x)), x * 2)


def test_no_rows_and_no_axes(double):
    assert double(np.zeros((0, 3), np.float32)).shape == (0, 3)
    result = hy.compile(lambda x: x + 1, np.float32(1))(2.0)
    assert (result.shape, result) == ((), 3)


@pytest.mark.parametrize(
    ("arguments", "named", "error", "message"),
    [
        ([normal(2, 4), normal(2, 1)], {}, hy.ShapeError, r"'x': expected shape \[batch, 3\], got \[2, 4\]"),
        ([normal(3), normal(2, 1)], {}, hy.ShapeError, r"expected shape \[batch, 3\], got \[3\]"),
        ([normal(2, 3), normal(5, 1)], {}, hy.ShapeError, r"got \[5, 1\], where batch is already 2"),
        ([[[1, 2, 3], [1]], normal(2, 1)], {}, hy.ShapeError, "'x': expected nested lists of equal lengths"),
        (["text", normal(2, 1)], {}, hy.DTypeError, "'x': expected float32, got str"),
        ([None, normal(2, 1)], {}, hy.DTypeError, "'x': expected float32, got NoneType"),
        ([normal(2, 3) * 1j, normal(2, 1)], {}, hy.DTypeError, "complex64"),
        ([normal(2, 3)], {}, hy.ArgumentError, r"expected the inputs \(x: .*, scale: .*\), got 1 by position"),
        ([normal(2, 3)] * 3, {}, hy.ArgumentError, "got 3 by position"),
        ([normal(2, 3)], {"size": 1}, hy.ArgumentError, "1 by position, 'size'"),
        ([normal(2, 3), normal(2, 1)], {"x": 1}, hy.ArgumentError, "2 by position, 'x'"),
    ],
)
def test_a_wrong_call_says_what_was_expected_and_what_came(pair, arguments, named, error, message):
    with pytest.raises(error, match=message) as caught:
        pair(*arguments, **named)
    assert isinstance(caught.value, hy.Error)


def test_integer_inputs_take_only_integers_that_fit():
    program = hy.compile(lambda ids: ids + 1, np.zeros(2, np.int32))
    assert program([1, 2]).tolist() == [2, 3]
    with pytest.raises(hy.DTypeError, match="expected int32, got float64"):
        program([1.0, 2.0])
    with pytest.raises(hy.DTypeError, match="do not fit in int32"):
        program([1, 1 << 40])


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("bad", [10**9, 50, -51, -(1 << 63), (1 << 63) - 1])
def test_an_index_out_of_range_touches_nothing(bad, isa):
    def write(ids, table):
        table = table.clone()
        table[ids] = 1.0
        return table

    table, ids = normal(50, 20), np.arange(40)
    wrong = np.where(ids == 37, bad, ids)
    for function in (lambda ids, table: table[ids], lambda ids, table: table[:, 0][ids], write):
        program = hy.compile(function, ids, table, isa=isa, dynamic=[None, {0: "rows"}])
        with pytest.raises(IndexError, match=rf"index {bad} is out of range for a size of 50 \(at .*test_program.py"):
            run_guarded(program, wrong, table)
        with pytest.raises(IndexError, match="size of 0"):
            run_guarded(program, ids, table[:0])
        assert_close(program(ids, table), function(hy.tensor(ids), hy.tensor(table)))


def test_sizes_work_as_numbers_for_every_batch():
    def function(x):
        rows = x.shape[0]
        return x / x.numel() + hy.arange(rows)[:, None] * rows**-0.5, x.reshape(-1, 2)[rows // 2 :]

    graph = hy.trace(function, normal(2, 4), dynamic=[{0: "batch"}])
    program = hy.compile(graph)
    for rows in (1, 2, 7, 100):
        x = normal(rows, 4)
        for results in (program(x), interpret(graph, [x])):
            for actual, expected in zip(results, function(hy.tensor(x)), strict=True):
                assert_close(actual, expected)


@pytest.mark.parametrize("part", [slice(1), slice(1, 2), slice(-1, None), slice(-2, -1)], ids=str)
def test_one_element_of_a_dynamic_axis_broadcasts(part):
    program = hy.compile(lambda x: x - x[:, part], normal(2, 4), dynamic=[{1: "n"}])
    for x in (normal(2, 2), normal(2, 19)):
        assert_close(program(x), x - x[:, part])
    with pytest.raises(hy.ShapeError, match="lies outside its axis"):
        program(normal(2, 0))


def test_what_cannot_be_proved_is_checked_at_each_call():
    table = hy.rand(8, 2)
    program = hy.compile(lambda x: x + table[: x.shape[0]], normal(3, 2), dynamic=[{0: "length"}])
    assert program(normal(8, 2)).shape == (8, 2)
    with pytest.raises(hy.ShapeError, match=r"test_program.py.*length=9"):
        program(normal(9, 2))
    program = hy.compile(hy.add, normal(3), normal(3), dynamic=[{0: "a"}, {0: "b"}])
    with pytest.raises(hy.ShapeError, match="a=3, b=1"):
        program(normal(3), normal(1))


def test_an_absurd_size_is_refused():
    program = hy.compile(
        lambda x: x[:, None, None, None] * x[:, None, None] * x[:, None] * x, normal(2), dynamic=[{0: "n"}]
    )
    with pytest.raises(hy.ShapeError, match="the limit is"):
        program(normal(100_000))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.max().item(),
        lambda x: x if x.shape[0] == 1 else -x,
        lambda x: x / len(x),
        lambda x: sum(x[n] for n in range(x.shape[0])),
        lambda x: x * float(x.shape[0]),
        lambda x: hy.tensor(x.numpy()),
    ],
)
def test_needing_a_traced_value_in_python_names_the_line(function):
    with pytest.raises(hy.TraceError, match=f"test_program.py:{function.__code__.co_firstlineno}:"):
        hy.compile(function, normal(2, 3), dynamic=[{0: "batch"}])


def test_compile_is_in_eval_mode_with_a_snapshot_of_the_weights():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)), normal(5, 3)
    program = hy.compile(model, x)
    assert model.training
    expected = model.eval()(hy.tensor(x))
    with hy.no_grad():
        model[0].weight.zero_()
    assert_close(program(x), expected)


def test_results_share_no_memory():
    constant, x = hy.ones(3), normal(3)
    program = hy.compile(lambda x: (x, constant, y := x.exp(), y), x)
    for _ in range(2):
        same, ones, first, second = program(x)
        assert ones.tolist() == [1, 1, 1]
        assert not np.shares_memory(same, x)
        assert not np.shares_memory(first, second)
        ones[:] = 0


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hy.compile(nn.Linear(2, 2), precision="int8"), hy.ArgumentError, "needs example inputs"),
        (lambda: hy.compile(hy.trace(hy.exp, normal(2)), normal(2)), hy.ArgumentError, "already has its input types"),
        (lambda: hy.compile(F.relu, normal(2), dynamic={0: "n"}), hy.ArgumentError, "one for each input"),
        (lambda: hy.compile(F.relu, normal(2), dynamic=[{1: "n"}]), hy.ShapeError, "lacks an axis"),
        (lambda: hy.compile(hy.exp, normal(2), normal(2)), hy.ArgumentError, "2 example inputs do not fit"),
        (lambda: hy.compile(hy.exp, normal(2), threads=0), hy.ArgumentError, "threads"),
        (lambda: hy.compile(hy.exp, normal(2), device="tpu"), hy.Error, "tpu"),
        (lambda: hy.compile(hy.exp, normal(2), precision="int3"), hy.ArgumentError, "int3"),
        (lambda: hy.compile(lambda x: {"y": 1}, normal(2)), hy.TraceError, "got dict"),
        (lambda: hy.compile(hy.ones(2).add_, normal(2)), hy.TraceError, "changed in place"),
        (lambda: hy.trace(hy.add, normal(2), normal(3), dynamic=[{0: "n"}] * 2), hy.ShapeError, "n is already 2"),
        (lambda: hy.trace(hy.exp, normal(2), output_names=["a", "b"]), hy.ArgumentError, "1 distinct output names"),
    ],
)
def test_a_wrong_compilation_names_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_names_never_reach_the_generated_code():
    name = 'a"; @evil\n*/'
    program = hy.compile(hy.trace(hy.exp, normal(2), dynamic=[{0: name}], input_names=[name], output_names=[name]))
    assert "evil" not in program.source("llvm")
    assert_close(program(**{name: normal(5)}), np.exp(normal(5)))


@pytest.mark.parametrize(
    "step",
    [
        lambda a, b: (a * 2, a + b),
        lambda a, b: (b, a),
        lambda a, b: (a.T + 1, a @ b),
        lambda a, b: (a - a.mean(0), b.flip(1)),
    ],
    ids=["pointwise", "swap", "transpose", "reduction"],
)
def test_updates_in_place_see_only_old_values(step):
    a, b = normal(40, 40), np.asfortranarray(normal(40, 40, seed=1))
    program = hy.compile(hy.trace(lambda a, b: (*step(a, b), a.sum()), a, b).updating({0: 0, 1: 1}))
    expected, total = step(hy.tensor(a), hy.tensor(b)), a.sum()
    assert program(a, b) == pytest.approx(total, abs=1e-3)
    assert_close(a, expected[0])
    assert_close(b, expected[1])


def test_no_name_of_a_dimension_is_taken_for_a_loop_variable():
    functions = lambda x: hy.arange(x.shape[0]), lambda x: hy.full((x.shape[0],), 1) * x.shape[0]
    positions, counts = (hy.compile(each, np.ones(3), dynamic=[{0: "i0"}])(np.ones(4)) for each in functions)
    assert (positions.tolist(), counts.tolist()) == ([0, 1, 2, 3], [4, 4, 4, 4])
    with pytest.raises(hy.FormatError, match="reserved"):
        hy.trace(hy.neg, np.ones(3), dynamic=[{0: "#turn1"}])
