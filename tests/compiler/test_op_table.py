"""Every operation of the table, compiled for each target, against eager execution."""

import pytest

import hybrid as hy
from tests.compiler.guarded import ISAS, run_guarded
from tests.op_table import OPS

COMPILED = [op for op in OPS if op.compiles]


def check(op, dtype, samples, isa):
    for sample in samples:
        arrays = op.arrays(sample, dtype)
        program = hy.compile(op.on(hy), *arrays, isa=isa)
        op.check(run_guarded(program, *arrays), op.eager(arrays), dtype)


@pytest.mark.parametrize("op", COMPILED, ids=lambda op: op.name)
def test_every_sample_on_the_best_target(op):
    check(op, op.dtypes[0], op.samples_for(op.dtypes[0]), ISAS[0])


@pytest.mark.slow
@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("op", COMPILED, ids=lambda op: op.name)
def test_every_type_on_every_target(op, isa):
    for dtype in op.dtypes:
        check(op, dtype, [op.samples[-1], *op.samples_for(dtype)[len(op.samples) :]], isa)
