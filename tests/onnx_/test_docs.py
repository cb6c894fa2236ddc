"""The pages on ONNX are current, and their code runs."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import manual
from tests.onnx_.operator_table import renewed
from tests.onnx_.support import model_from, written

ROOT = Path(__file__).parents[2]


def test_the_table_of_operators_is_current():
    page = (ROOT / "docs/onnx.md").read_text(encoding="utf-8")
    assert page == renewed(page), "run: python -m tests.onnx_.operator_table docs/onnx.md"


@pytest.mark.slow
@pytest.mark.parametrize("page", ["onnx", "onnxruntime"])
def test_a_page_runs(page, tmp_path, monkeypatch):
    """In a new process, which has not imported ONNX Runtime."""
    written(model_from("(float[n, 3, h, w] image) => (scores) { scores = GlobalAveragePool(image) }"), tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    subprocess.run([sys.executable, "-P", manual.__file__, ROOT / f"docs/{page}.md"], cwd=tmp_path, check=True)
