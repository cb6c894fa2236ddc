"""Every public name tells a user what it does, and every example in a docstring runs."""

import ast
import doctest
import importlib.util
import inspect
import pkgutil
import re
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from tests.test_public_names import PARAGRAPHS, exported

ROOT = Path(__file__).parent.parent
# Importing these would start MPI, or load Ray, so their source is read.
UNIMPORTED = [path for path, *_ in PARAGRAPHS if path.startswith("hybrid.cluster.")]
INTERNAL = {f"{path}.{name[1:]}" for path, *names in PARAGRAPHS for name in names if name.startswith("-")}
NEED_AN_EXAMPLE = """
    compile trace jit cond while_loop fit save Program.save onnx.save Tensor tensor matmul einsum gather scatter cat
    no_grad manual_seed autograd.Function nn.Module nn.Parameter nn.Sequential nn.Linear nn.Conv2d nn.LSTM nn.Embedding
    nn.MultiheadAttention nn.GraphModule nn.functional.cross_entropy optim.SGD optim.Adam utils.data.DataLoader
"""


def public_objects():
    """Each promised name, and each method and property of such a class, that can have a docstring of ours."""
    paths = [path for path, *_ in PARAGRAPHS if path not in UNIMPORTED]
    found = {path: pkgutil.resolve_name(path) for path in paths}
    for path in paths:
        members = {f"{path}.{name}": getattr(found[path], name) for name in getattr(found[path], "__all__", ())}
        paths += [new for new, each in members.items() if inspect.ismodule(each) and new not in found]
        found |= members
    for path, owner in list(found.items()):
        if inspect.isclass(owner) and is_ours(owner):
            found |= {f"{path}.{name}": getattr(owner, name) for name in dir(owner) if not name.startswith("_")}
    return {path: each for path, each in found.items() if path not in INTERNAL and is_ours(each)}


def is_ours(value):
    value = value.fget if isinstance(value, property) else value
    module = value.__name__ if inspect.ismodule(value) else callable(value) and getattr(value, "__module__", None)
    return str(module).partition(".")[0] == "hybrid"


def docstring_of(path, value):
    """A method may leave its docstring to the one that it overrides. A class may not."""
    owner, _, name = path.rpartition(".")
    if value.__doc__ or inspect.isclass(value):
        return value.__doc__ or ""
    bases = getattr(pkgutil.resolve_name(owner), "__mro__", ())
    overridden = [getattr(base, name) for base in bases if name in vars(base)]
    return next((each.__doc__ for each in overridden if is_ours(each) and each.__doc__), "")


def tells_something(name, docstring):
    """More than the name, and no signature such as a data class makes up."""
    words = set(re.findall(r"[^\W_]+|[-+*/|~]", docstring.lower())) - {"the", "a", name.lower()}
    return len(words) > 1 and not docstring.startswith(f"{name}(")


def test_every_public_name_has_a_docstring():
    docstrings = {path: docstring_of(path, each) for path, each in public_objects().items()}
    for path in UNIMPORTED:
        tree = ast.parse(Path(importlib.util.find_spec(path).origin).read_text("utf-8"))
        functions = [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name in exported(path)]
        docstrings |= {f"{path}.{node.name}": ast.get_docstring(node) or "" for node in functions}
    assert {"hybrid.abs", "hybrid.Tensor.shape", "hybrid.nn.Linear.forward", "hybrid.cluster.mpi.shard"} < {*docstrings}
    assert [path for path, text in docstrings.items() if not tells_something(path.rpartition(".")[2], text)] == []


def test_the_main_names_have_an_example():
    objects = public_objects()
    assert [name for name in NEED_AN_EXAMPLE.split() if ">>>" not in objects[f"hybrid.{name}"].__doc__] == []


def examples():
    """From the source, so that no example is missed, and collecting them imports nothing."""
    for file in sorted(file for layer in ("hybrid", "ir", "runtime") for file in (ROOT / layer).rglob("*.py")):
        source = file.read_text("utf-8")
        for node in ast.walk(ast.parse(source)) if ">>> " in source else ():
            if isinstance(node, ast.FunctionDef | ast.ClassDef) and ">>> " in (text := ast.get_docstring(node) or ""):
                yield pytest.param(text, id=f"{file.stem}.{node.name}")


@pytest.mark.parametrize("docstring", list(examples()))
def test_example(docstring, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hy.manual_seed(0)
    names = {"__name__": "example", "hy": hy, "nn": hy.nn, "F": hy.nn.functional, "np": np}
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(doctest.DocTestParser().get_doctest(docstring, names, "example", None, None))
    assert attempted and not failed
