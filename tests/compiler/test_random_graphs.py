import pytest

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.verify import verify
from hybrid.ir.passes.lowering import lower
from tests.compiler.guarded import ISAS, assert_close, run_guarded
from tests.random_graphs import random_function


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(n, marks=pytest.mark.slow) for n in range(40, 400))])
def test_compiled_equals_eager(seed):
    isa, dynamic = ISAS[seed // 2 % len(ISAS)], seed % 2
    function, arrays = random_function(seed)
    graph = hy.trace(function, *arrays, dynamic=[{0: "rows"}] if dynamic else None)
    lowered = lower(graph, lambda name, graph: verify(graph))
    program = hy.compile(graph, isa=isa, threads=3)
    for rows in (None, 1, 19, 0) if dynamic else (None,):
        arrays = random_function(seed, rows)[1]
        expected = function(*map(hy.tensor, arrays))
        for results in (interpret(lowered, arrays), run_guarded(program, *arrays)):
            for actual, wanted in zip(results, expected, strict=True):
                assert_close(actual, wanted, 1e-4, least_scale=0.01)
