import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybrid as hy
from hybrid.ir.interpreter import interpret
from hybrid.ir.rewrites import lower
from hybrid.ir.verify import verify
from tests.compiler.guarded import ISAS, assert_close, run_guarded
from tests.random_graphs import random_function

SEEDS = st.integers(0, 1 << 30)


def check(seed, isa, dynamic):
    function, arrays = random_function(seed)
    graph = hy.trace(function, *arrays, dynamic=[{0: "rows"}] if dynamic else None)
    lowered = lower(graph, lambda name, graph: verify(graph))
    program = hy.compile(graph, isa=isa, threads=3)
    for rows in (None, 1, 19, 0) if dynamic else (None,):
        arrays = random_function(seed, rows)[1]
        expected = function(*map(hy.tensor, arrays))
        for results in (interpret(lowered, arrays), run_guarded(program, *arrays)):
            for actual, wanted in zip(results, expected, strict=True):
                assert_close(actual, wanted, 1e-4)


@settings(max_examples=60)
@given(SEEDS, st.sampled_from(ISAS), st.booleans())
def test_compiled_equals_eager(seed, isa, dynamic):
    check(seed, isa, dynamic)


@pytest.mark.slow
@settings(max_examples=400)
@given(SEEDS, st.sampled_from(ISAS), st.booleans())
def test_many_more(seed, isa, dynamic):
    check(seed, isa, dynamic)
