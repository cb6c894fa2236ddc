"""Symbolic arithmetic against plain integers."""

import itertools
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybrid as hy
from hybrid.ir.base import sizes
from hybrid.ir.base.ranges import Ranges
from hybrid.ir.base.sizes import dim, of_atom, var
from hybrid.ir.base.types import Condition
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.kernel.indexing import reshaped_index

N = dim("n")
I, J = var("i", 4), var("j", N)  # noqa: E741
SYMBOLS = {"n": N, "i": of_atom(I), "j": of_atom(J)}
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}

divisors = st.integers(1, 12) | st.sampled_from(["n", ("*", "n", 4), ("+", "n", 2)])
trees = st.recursive(
    st.sampled_from(list(SYMBOLS)) | st.integers(-8, 16),
    lambda inner: (
        st.tuples(st.sampled_from(["+", "+", "-", "*", "min", "max"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=8,
)


def build(tree, leaves, operators):
    if isinstance(tree, tuple):
        return operators[tree[0]](*(build(each, leaves, operators) for each in tree[1:]))
    return leaves.get(tree, tree)


@settings(max_examples=600)
@given(trees)
def test_simplifying_keeps_values_and_proofs_are_true(tree):
    symbolic = build(tree, SYMBOLS, {**OPERATORS, "min": sizes.minimum, "max": sizes.maximum})
    step = sizes.stride_of(symbolic, I)
    for n in (1, 2, 5):
        for i, j in itertools.product(range(4), range(n)):
            values = {sizes.as_atom(N): n, I: i, J: j}
            expected = build(tree, {"n": n, "i": i, "j": j}, {**OPERATORS, "min": min, "max": max})
            assert sizes.substitute(symbolic, values) == expected
            assert expected >= 0 or not sizes.nonnegative(symbolic)
            if step is not None:
                assert sizes.substitute(symbolic, {**values, I: 0}) + i * sizes.substitute(step, values) == expected


@settings(max_examples=300)
@given(trees, st.lists(st.tuples(trees, st.sampled_from(["==", ">="])), max_size=3))
def test_what_ranges_say_is_true_where_their_conditions_hold(tree, required):
    def symbolic(tree):
        return build(
            tree, {name: dim(name) for name in "nij"}, {**OPERATORS, "min": sizes.minimum, "max": sizes.maximum}
        )

    ranges, size, conditions = Ranges(), symbolic(tree), [Condition(symbolic(each), is_) for each, is_ in required]
    for condition in conditions:
        ranges.note(condition)
    simple, proved = ranges.simplified(size), ranges.nonnegative(size)
    for values in itertools.product((1, 2, 9), (0, 3), (0, 1, 20)):
        dims = dict(zip("nij", values, strict=True))
        if all(condition.holds(dims) for condition in conditions):
            assert sizes.evaluate(simple, dims) == sizes.evaluate(size, dims)
            assert sizes.evaluate(size, dims) >= 0 or not proved


def test_a_size_that_was_checked_is_not_clamped_again():
    ranges = Ranges()
    ranges.note(Condition(sizes.minimum(N, 8) - N, "=="))
    ranges.note(Condition((N + 1) // 2 - 2, ">="))
    assert [ranges.simplified(each) for each in (sizes.minimum(N, 9), sizes.maximum(N - 3, 0))] == [N, N - 3]
    assert not ranges.nonnegative(N - 4) and not ranges.nonnegative(7 - N)


def shrinking(x):
    for _ in range(30):
        x = x[x.shape[0] // 9 :]
    return x


def squaring(x):
    count = x.shape[0]
    for _ in range(6):
        count = (count * count + 7) % 101  # multiplied out, its terms would not fit in 64 bits
    return x[:count]


@pytest.mark.parametrize("function", [shrinking, squaring])
def test_a_size_that_grows_unwieldy_is_computed_by_the_program(function):
    x = np.arange(3000, dtype=np.float32)
    graph = hy.trace(function, x, dynamic=[{0: "n"}])
    program = hy.compile(graph)
    assert graph.defined
    for length in (0, 17, 3000):
        np.testing.assert_array_equal(program(x[:length]), function(x[:length]))


def test_an_input_may_have_a_size_that_follows_from_another():
    def pairs(x, y):
        assert x.shape[0] == 2 * y.shape[0] + 1
        return x[1:].view(-1, 2).sum(1) * y

    program = hy.compile(pairs, hy.ones(5), hy.ones(2), dynamic=[{0: "2*s + 1"}, {0: "s"}])
    assert program(np.arange(7.0), np.arange(3.0)).tolist() == [0, 7, 22]
    with pytest.raises(hy.ShapeError, match=r"does not fit the formula '2\*s \+ 1'.*s=3"):
        program(np.arange(8.0), np.arange(3.0))
    assert [x.shape for x in hy.inspect.example_inputs(program, {"s": 4}).values()] == [(9,), (4,)]


def test_a_formula_gives_a_name_that_no_input_has_by_itself():
    graph = hy.trace(lambda x: x.view(-1, 4).sum(1), hy.ones(8), dynamic=[{0: "4*k"}])
    assert interpret(graph, [np.ones(12, np.float32)])[0].tolist() == [4, 4, 4]
    with pytest.raises(hy.ShapeError, match="formula"):
        interpret(graph, [np.ones(13, np.float32)])
    assert not hy.trace(hy.neg, hy.ones(8), dynamic=[{0: "seq-len"}]).conditions


def test_a_reshape_and_its_inverse_leave_no_division():
    shape = (dim("batch"), dim("length") - 2, 12, 32)
    index = tuple(of_atom(var(f"i{axis}", size)) for axis, size in enumerate(shape))
    for other in [(sizes.product(shape),), (shape[0] * shape[1], 384), (shape[0], shape[1] * 3, 128)]:
        assert reshaped_index(reshaped_index(index, shape, other), other, shape) == index


def test_repeated_slices_and_strides_stay_small():
    size = N
    for _ in range(1000):
        size = sizes.maximum(size - 1, 0)
    assert str(size) == "max(0, n - 1000)"
    assert str((((N + 1) // 2 + 1) // 2 + 1) // 2) == "((n + 7)//8)"


def test_a_name_cannot_pass_for_an_expression():
    assert dim("a*b") != dim("a") * dim("b")
    assert (dim("a + b") // 2) != (dim("a") + dim("b")) // 2
