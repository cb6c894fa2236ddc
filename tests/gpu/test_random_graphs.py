import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hybrid as hy
from tests.gpu.support import assert_close, spoil_idle_memory
from tests.random_graphs import random_function

SEEDS = st.integers(0, 1 << 30)


def check(seed, dynamic):
    function, arrays = random_function(seed)
    program = hy.compile(function, *arrays, dynamic=[{0: "rows"}] if dynamic else None, device="gpu")
    for rows in (None, 19, 0) if dynamic else (None,):
        arrays = random_function(seed, rows)[1]
        spoil_idle_memory()
        assert_close(program(*arrays), function(*map(hy.tensor, arrays)), 1e-4)


@settings(max_examples=10)
@given(SEEDS, st.booleans())
def test_compiled_equals_eager(seed, dynamic):
    check(seed, dynamic)


@pytest.mark.slow
@settings(max_examples=25)
@given(SEEDS, st.booleans())
def test_many_more(seed, dynamic):
    check(seed, dynamic)
