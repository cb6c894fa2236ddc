"""A file of format version 1, with every operator, must load in every later release. Never write it again."""

from pathlib import Path

import numpy as np

import hybrid as hy
from tests.compiler.guarded import assert_close

DATA = Path(__file__).parents[1] / "data"


def test_it_gives_the_results_that_it_gave_then():
    program, then = hy.Program.load(DATA / "program-v1.hyb"), np.load(DATA / "program-v1.npz")
    assert repr(program.inputs) == "(x: float32[batch, 2, length],)"
    for port, result in zip(program.outputs, program(then["x"]), strict=True):
        assert_close(result, then[port.name])
