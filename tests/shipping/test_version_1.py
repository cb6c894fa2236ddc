"""A file of format version 1, with every operator, must load in every later release. Never write it again."""

from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from hybrid.ir.ops.primitives import OPERATIONS
from hybrid.runtime import hyb_file
from tests.compiler.guarded import assert_close

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_it_gives_the_results_that_it_gave_then(device):
    if device == "gpu" and not hy.gpu.is_available():
        pytest.skip("no GPU adapter")
    program, then = hy.Program.load(DATA / "program-v1.hyb", device=device), np.load(DATA / "program-v1.npz")
    assert repr(program.inputs) == "(x: float32[batch, 2, length],)"
    for port, result in zip(program.outputs, program(then["x"]), strict=True):
        assert_close(result, then[port.name])


def test_a_file_with_regions_gives_the_results_that_it_gave_then():
    program, then = hy.Program.load(DATA / "program-v2-regions.hyb"), np.load(DATA / "program-v2-regions.npz")
    for port, result in zip(program.outputs, program(then["x"]), strict=True):
        assert_close(result, then[port.name])


def test_a_file_with_a_forest_and_strings_gives_the_results_that_it_gave_then():
    program = hy.Program.load(DATA / "program-v2-forest.hyb")
    labels, scores = program([[0.0], [np.nan], [1.0]])
    assert (labels.tolist(), program.metadata) == (["low", "low", "high"], {"about": "one stump"})
    assert scores.tolist() == [[0.75, 0.25], [0.75, 0.25], [0, 1]]


def test_a_kept_file_has_each_version_in_use():
    """A new operator or version needs a file of its own beside the old ones, so that later releases read it too."""
    assert (DATA / f"program-v{hyb_file.VERSION}.hyb").exists()
    graphs = [hyb_file.read(path).program["graph"] for path in DATA.glob("program-*.hyb")]
    kept = {pair for graph in graphs for pair in graph["operators"].items()}
    assert {(name, operator.version) for name, operator in OPERATIONS.items() if operator.version} <= kept
