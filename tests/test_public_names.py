"""Each name in `public_names.txt` is a promise. A paragraph there is a module or class, and then its names.

A name with a minus in front is internal, though it has no underscore. A name that is not listed at all fails.
"""

import ast
import importlib.util
import pkgutil
import re
from pathlib import Path
from types import ModuleType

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
def test_the_public_names_are_the_promised_ones(paragraph):
    path, *names = paragraph
    assert set(exported(path)) == {name.removeprefix("-") for name in names}


def test_each_public_module_has_a_paragraph():
    listed = {path for path, *_ in PARAGRAPHS}
    modules = [path for path in listed if not path.startswith("hybrid.cluster.")]
    members = {
        f"{path}.{name}": getattr(pkgutil.resolve_name(path), name) for path in modules for name in exported(path)
    }
    assert {path for path, member in members.items() if isinstance(member, ModuleType)} - listed == set()


def test_the_package_lists_no_internal_name():
    assert set(dir(hy)) - set(hy.__all__) == {
        "__version__",
        "einops",
        "inspect",
        "onnx",
        "onnxruntime",
        "text",
        "vision",
    }
