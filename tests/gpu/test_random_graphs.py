import pytest

import hybrid as hy
from tests.gpu.support import assert_close, spoil_idle_memory
from tests.random_graphs import random_function


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(n, marks=pytest.mark.slow) for n in range(10, 40))])
def test_compiled_equals_eager(seed):
    dynamic = seed % 2
    function, arrays = random_function(seed)
    program = hy.compile(function, *arrays, dynamic=[{0: "rows"}] if dynamic else None, device="gpu")
    for rows in (None, 19, 0) if dynamic else (None,):
        arrays = random_function(seed, rows)[1]
        spoil_idle_memory()
        assert_close(program(*arrays), function(*map(hy.tensor, arrays)), 1e-4)
