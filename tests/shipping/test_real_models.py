"""The benchmark's models, saved, loaded and joined into batches."""

import os
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from benchmarks.workloads import files, prepare
from hybrid.ir.passes.rows import independent_batch
from tests.compiler.guarded import assert_close


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["mobilenetv2.b1", "minilm.b1s16", "distilgpt2.b1s64"])
def test_a_saved_model_gives_each_row_of_a_batch_its_own_result(tmp_path, workload):
    folder = Path(os.environ.get("HYBRID_MODELS", "build/models"))
    prepare(folder, workload)
    model, inputs = files(folder, workload)
    original, first = hy.compile(hy.onnx.load(model)), dict(np.load(inputs))
    original.save(tmp_path / "model.hyb")
    loaded = hy.Program.load(tmp_path / "model.hyb", trust=True)
    assert (tmp_path / "model.hyb").stat().st_size < 1.05 * model.stat().st_size
    (tmp_path / "model.hyb").unlink()
    assert independent_batch(loaded._graph).output_axes == (0,)
    second = {name: np.flip(x, -1) for name, x in first.items()}
    joined = loaded(**{name: np.concatenate([first[name], second[name]]) for name in first})
    assert_close(joined, np.concatenate([original(**first), original(**second)]), 1e-4)
