"""Symbolic arithmetic against plain integers."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from hybrid.ir.base import sizes
from hybrid.ir.base.sizes import dim, of_atom, var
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
