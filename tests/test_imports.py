"""The source's layers: which module may import which."""

import ast
import graphlib
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# A module imports only from its own line and those above it. `ir` installs as `hybrid.ir`, and so on.
LAYERS = """
    ir codegen
    ir.base
    ir.ops
    ir.graph
    ir.kernel
    ir.passes
    ir.plan
    ir.formats
    codegen.cpu
    codegen.wgsl
    runtime.base
    runtime.cpu runtime.gpu
    runtime
    core late_names
    ops
    autograd complex_numbers
    tensors tensor_methods numpy_protocols linalg catalog special sparse fft
    nn optim utils random cpu cuda gpu amp accelerator backends mps xpu version settings testing multiprocessing
    distributions func einops fx
    compiler pytorch
    training grx serialization
    onnx model_files
    onnxruntime
    names text inspect serve cluster distributed vision cli __main__
"""
RANKS = {name: rank for rank, line in enumerate(LAYERS.splitlines()) for name in line.split()}


@cache
def modules():
    found = {}
    for path in (path for top in ("ir", "codegen", "runtime", "hybrid") for path in (ROOT / top).rglob("*.py")):
        parts = [part for part in path.relative_to(ROOT).with_suffix("").parts if part not in ("hybrid", "__init__")]
        found[".".join(["hybrid", *parts])] = ast.parse(path.read_text(encoding="utf-8"))
    return found


def run_time_statements(node):
    yield node
    for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if for_types else ast.iter_child_nodes(node):
        if not isinstance(child, ast.expr):
            yield from run_time_statements(child)


def bindings(tree):
    """Each name that an import of ours binds, at any depth, with the module that it is or comes from."""
    for node in run_time_statements(tree):
        if isinstance(node, ast.Import):
            yield from ((each.asname or each.name, each.name) for each in node.names if each.name in modules())
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import hides its layer"
            for each in node.names if node.module in modules() else ():
                inner = f"{node.module}.{each.name}"
                yield each.asname or each.name, inner if inner in modules() else node.module


@cache
def imports():
    return {name: {module for _, module in bindings(tree)} - {name} for name, tree in modules().items()}


def rank(module):
    """The package itself, which gathers the public names, is with the tools at the end."""
    if module == "hybrid":
        return RANKS["cli"]
    parts = module.split(".")[1:]
    assert parts[0] in RANKS, f"{module} has no place in LAYERS"
    return RANKS.get(".".join(parts[:2])) or RANKS[parts[0]]


def test_there_is_no_import_circle():
    assert sum(map(len, imports().values())) > len(modules())
    graphlib.TopologicalSorter(imports()).prepare()  # the error names a circle


def test_imports_follow_the_order_of_the_layers():
    pairs = [(module, used) for module, each in imports().items() for used in each]
    assert [(module, used) for module, used in pairs if rank(used) > rank(module)] == []


def injections(tree):
    """What a module stores, as it is imported, on something that it has imported."""
    imported = dict(bindings(tree))
    pending = list(tree.body)
    for node in pending:
        if not isinstance(node, ast.FunctionDef | ast.Lambda):
            pending += ast.iter_child_nodes(node)
        stores = isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)
        sets = isinstance(node, ast.Call) and ast.unparse(node.func) == "setattr"
        if stores or sets:
            owner = ast.unparse(node if stores else node.args[0]).replace("[", ".").partition(".")[0]
            if owner in imported:
                yield imported[owner], ast.unparse(node)


def test_no_layer_is_handed_a_way_to_call_upward():
    found = [(module, *each) for module, tree in modules().items() for each in injections(tree)]
    assert [(module, text) for module, owner, text in found if rank(owner) < rank(module)] == []


@pytest.mark.parametrize("line", ["Graph.run = print", "setattr(Graph, 'run', print)", "Graph.hooks['run'] = print"])
def test_an_injection_is_seen(line):
    source = f"from hybrid.ir.graph.nodes import Graph\nfor _ in [0]:\n    {line}"
    assert [owner for owner, _ in injections(ast.parse(source))] == ["hybrid.ir.graph.nodes"]


FIRST_USES = [
    "import hybrid; assert 'numpy' not in sys.modules; assert len(dir(hybrid)) > 400",
    "from hybrid import *; assert ones(2).sum() == 2",
    "from hybrid.ops.creation import ones; assert ones(2).sum() == 2",
    "import hybrid.runtime.cpu.backend",
    "import hybrid, pickle; assert pickle.loads(pickle.dumps(hybrid.relu)) is hybrid.relu",
]


@pytest.mark.slow
@pytest.mark.parametrize("code", FIRST_USES)
def test_anything_may_be_imported_first(code):
    subprocess.run([sys.executable, "-c", f"import sys\n{code}"], cwd=ROOT, check=True)
