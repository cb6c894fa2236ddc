from pathlib import Path

from hybrid.onnx.operator_table import renewed


def test_the_table_of_operators_is_current():
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text(encoding="utf-8")
    assert page == renewed(page), "run: python -m hybrid.onnx.operator_table docs/onnx.md"
