"""Each name in `public_names.txt` is a promise. A paragraph there is a module or class, and then its names."""

import ast
import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest

import hybrid as hy

PARAGRAPHS = [each.split() for each in Path(__file__).with_name("public_names.txt").read_text().split("\n\n")]


def exported(path):
    if path.startswith("hybrid.cluster."):  # importing these would start MPI, or load Ray
        source = Path(importlib.util.find_spec(path).origin).read_text("utf-8")
        return ast.literal_eval(re.search(r"__all__ = (\[.*?\])", source, re.DOTALL)[1])
    owner = pkgutil.resolve_name(path)
    if isinstance(owner, type):
        return [name for name in dir(owner) if not name.startswith("_")]
    return [name for name in owner.__all__ if hasattr(owner, name)]


@pytest.mark.parametrize("paragraph", PARAGRAPHS, ids=lambda paragraph: paragraph[0])
def test_no_promised_name_is_gone(paragraph):
    path, *names = paragraph
    assert set(names) - set(exported(path)) == set()


def test_the_package_lists_no_internal_name():
    assert set(dir(hy)) - set(hy.__all__) == {"__version__", "inspect", "onnx"}
