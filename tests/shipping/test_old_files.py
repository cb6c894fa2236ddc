"""Every later release must load the `.hyb` files in `tests/data`, which use all of the format. Never write one again.

A new operator, version or field needs a file of its own beside them.
"""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import hybrid as hy
from hybrid.ir.base.dtypes import DTYPES
from hybrid.ir.base.encodings import ENCODINGS
from hybrid.ir.formats.migrations import RETIRED
from hybrid.ir.graph.composites import BODIES
from hybrid.ir.graph.interface import Interface
from hybrid.ir.ops.primitives import OPERATIONS
from hybrid.runtime import hyb_file
from tests.compiler.guarded import assert_close

DATA = Path(__file__).parents[1] / "data"
STORED = {name: operation for name, operation in OPERATIONS.items() if operation.version}


def checked(name, device="cpu"):
    """The file's program, once it has given the results that it gave when it was written."""
    program, then = hy.Program.load(DATA / f"{name}.hyb", device=device), np.load(DATA / f"{name}.npz")
    results = program(*(then[port.name] for port in program.inputs))
    for port, result in zip(program.outputs, results, strict=True):
        assert_close(result, then[port.name])
    return program


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)])
def test_version_1(device):
    if device == "gpu" and not hy.gpu.is_available():
        pytest.skip("no GPU adapter")
    assert repr(checked("program-v1", device).inputs) == "(x: float32[batch, 2, length],)"


def test_a_narrow_weight():
    weight = np.arange(12).reshape(4, 3) / 2
    assert hy.Program.load(DATA / "program-v2.hyb")(np.eye(2, 4)).tolist() == weight[:2].tolist()


def test_regions():
    checked("program-v2-regions")


@pytest.mark.slow
def test_the_variants_of_operators_and_weights():
    program = checked("program-v2-variants")
    assert program.labels == {"x": tuple("abcdef"), "gelu": (3, 1, 4, 15, 9, 2)}
    assert program._interface.empty_sequences == ("nothing",)


def test_a_forest_and_strings():
    program = hy.Program.load(DATA / "program-v2-forest.hyb")
    labels, scores = program([[0.0], [np.nan], [1.0]])
    assert (labels.tolist(), program.metadata) == (["low", "low", "high"], {"about": "one stump"})
    assert scores.tolist() == [[0.75, 0.25], [0.75, 0.25], [0, 1]]


def features_in(value):
    """The keys in some JSON that are not empty, and the forms that its nodes, conditions and encoded weights take."""
    match value:
        case {"op": op, "operands": operands, "attributes": attributes}:
            yield op, "operands", len(operands)
            yield from ((op, name, str(each)) for name, each in attributes.items())
        case {"encoding": encoding, "dtype": dtype}:
            yield encoding, dtype
        case {"relation": relation}:
            yield relation
    if isinstance(value, dict):
        yield from (key for key, each in value.items() if each)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from features_in(each)


def features_of(name, operation):
    yield name, operation.version
    for attribute, kind in operation.attributes.items():
        choices = kind.split("|") if "|" in kind else ["True", "False"] if kind == "flag" else []
        yield from ((name, attribute, each) for each in (["None"] if kind.endswith("?") else choices))
    if operation.kind == "composite":
        operands = [each for each in inspect.signature(BODIES[name]).parameters.values() if "Node" in each.annotation]
        needed = sum(each.default is not None for each in operands)
        yield from ((name, "operands", count) for count in (needed, len(operands)))


def test_the_files_use_all_of_the_format():
    assert (DATA / f"program-v{hyb_file.VERSION}.hyb").exists()
    used = set()
    for program, tensors in map(hyb_file.read, DATA.glob("program-*.hyb")):
        used.update(features_in(program), program["graph"]["operators"].items())
        used.update(*((name.partition(".")[0], each.dtype.name) for name, each in tensors.items()))
    wanted = {*DTYPES, *Interface._fields, "states", "state", "sum", "//", "min", "max", "==", ">="}
    wanted.update((encoding, dtype) for encoding in ENCODINGS for dtype in ("int8", "uint8"))
    wanted.update((name, version) for name, (version, _) in RETIRED.items())
    wanted.update(*(features_of(*each) for each in STORED.items()))
    assert wanted - used == set()


def test_the_manual_lists_each_operator_with_its_attributes():
    page = (DATA.parents[1] / "docs/hyb-format.md").read_text(encoding="utf-8").partition("\n## Operators\n")[2]
    listed = {
        name: {key: kind.replace("/", "|") for key, kind in re.findall(r"`(\w+): (\S+?)`", attributes)}
        for calls, attributes in re.findall(r"^\| (`\w+\(.*?) \|(.*?)\|", page, re.MULTILINE)
        for name in re.findall(r"`(\w+)\(", calls)
    }
    retired = {name: attributes for name, (_, attributes) in RETIRED.items()}
    assert listed == {name: operation.attributes for name, operation in STORED.items()} | retired
