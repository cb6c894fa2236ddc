"""What an export writes and refuses, from Python and from the command line."""

import errno
import json
import subprocess
import sys

import numpy as np
import pytest

import hybrid as hy
from hybrid.cli import main
from hybrid.compiler.program import compiled
from hybrid.core import dispatch
from hybrid.ir.graph.builder import emit
from hybrid.runtime.base.backend import Options
from hybrid.runtime.export import folder as exporting
from hybrid.runtime.export.sources import c_name
from tests.compiler.guarded import assert_close, normal
from tests.export.support import HERE, STRICT, compiler, execute, link, on_linux, through_example
from tests.inspection.conftest import missing

X = normal(2, 3)
FILES = ["CMakeLists.txt", "example.c", "libnet.a", "net.h", "net.weights"]


@pytest.fixture(scope="module")
def program():
    return hy.compile(lambda x: x * hy.tensor(X), X)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("stem", "name"),
    [
        ("ResNet_50", "ResNet_50"),
        ("my-model.v2 (1)", "my_model_v2_1"),
        ("3d", "model_3d"),
        ("模型", "model"),
        ("", "model"),
        ("../_x", "x"),
        ("sem", "model_sem"),
        ("hybrid", "model_hybrid"),
        ("a" * 300, "a" * 100),
    ],
)
def test_a_name_becomes_an_identifier(stem, name):
    assert c_name(stem) == name == c_name(name)


@pytest.mark.parametrize(
    "options",
    [
        {"target": "wasm"},
        {"target": ["linux-x86_64"]},
        {"target": "linux-x86_64", "isa": "neon"},
        {"target": "macos-arm64", "isa": ["neon", "avx2"]},
        {"isa": ""},
        {"isa": []},
        {"isa": [["sse"]]},
        {"name": 5},
    ],
)
def test_wrong_options(program, options, tmp_path):
    with pytest.raises(hy.ArgumentError, match=f"{list(options)[-1]}: expected"):
        program.export(tmp_path / "net", **options)
    assert not contents(tmp_path)


def test_a_call_of_python_is_refused(tmp_path):
    def function(x):
        node = emit("result", emit("host", dispatch.value_of(x), function=np.negative), index=0)
        return dispatch.from_node(node)

    program = compiled(hy.trace(function, X), Options())
    np.testing.assert_array_equal(program(X), -X)
    with pytest.raises(hy.UnsupportedError, match="calls Python"):
        program.export(tmp_path / "net")
    assert not contents(tmp_path)


@pytest.mark.slow
def test_a_gpu_program_is_refused_but_its_file_is_not(tmp_path):
    if not hy.gpu.is_available():
        missing("there is no GPU adapter")
    program = hy.compile(hy.neg, X, device="gpu")
    with pytest.raises(hy.UnsupportedError, match="only a CPU program"):
        program.export(tmp_path / "net")
    program.save(tmp_path / "net.hyb")
    assert main(["export", str(tmp_path / "net.hyb"), "-o", str(tmp_path / "net"), "--isa", "generic"]) == 0


def test_a_training_step_is_refused(tmp_path):
    layer = hy.nn.Linear(3, 1)
    optimizer = hy.optim.SGD(layer.parameters(), lr=0.1)

    @hy.jit
    def step(x):
        optimizer.zero_grad()
        (loss := layer(x).sum()).backward()
        optimizer.step()
        return loss

    step(hy.tensor(X))
    with pytest.raises(hy.UnsupportedError, match="training step"):
        step.programs[0].export(tmp_path / "net")


def test_a_failure_leaves_the_folder_as_it_was(program, tmp_path, monkeypatch):
    program.export(tmp_path / "net", isa="generic")
    before = contents(tmp_path / "net")
    assert sorted(before) == FILES

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(exporting, "object_file", full)
    for folder in (tmp_path / "net", tmp_path / "new" / "net"):
        with pytest.raises(OSError, match="No space"):
            hy.compile(lambda x: x + hy.tensor(X + 1), X).export(folder, isa="generic")
    monkeypatch.setattr(exporting, "MAX_EMBEDDED_BYTES", 100)
    with pytest.raises(hy.UnsupportedError, match="at most 100 can be embedded"):
        program.export(tmp_path / "new", embed=True, isa="generic")
    assert contents(tmp_path / "net") == before and [path.name for path in tmp_path.iterdir()] == ["net"]


@pytest.mark.parametrize("name", FILES[2:])
def test_another_file_of_the_same_name_is_not_overwritten(program, name, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(hy.ArgumentError, match="would overwrite"):
        program.export(tmp_path, name="net")
    with pytest.raises(hy.ArgumentError, match="is no folder"):
        program.export(tmp_path / name)
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.slow
def test_exporting_again_gives_the_same_bytes_and_keeps_edits(program, tmp_path):
    program.export(tmp_path, name="net")
    first = contents(tmp_path)
    (tmp_path / "example.c").write_bytes(edited := first["example.c"] + b"/* mine */")
    with pytest.warns(UserWarning, match="example.c is not as an export left it"):
        written = program.export(tmp_path, name="net").files
    assert contents(tmp_path) == first | {"example.c": edited}
    assert [path.name for path in written] == [name for name in FILES if name != "example.c"]


@pytest.mark.slow
def test_it_holds_no_folder_and_no_data_that_it_does_not_need(tmp_path):
    data = normal(200, 8)
    table = hy.tensor(data)
    hy.compile(lambda i: table[:2][i] - table.mean(0), np.array([1])).export(tmp_path, isa="generic")
    everything = b"".join(contents(tmp_path).values())
    assert data[1].tobytes() in everything and data[100].tobytes() not in everything
    assert b"test_files.py:" in everything and str(HERE).encode() not in everything


HOSTILE = [
    '*/ #error "out" /*',
    "a\\",
    "??/",
    "line\nbreak\r",
    '"\\00 %s @NAME@ @SUMMARY@',
    "模型\u202e",
    "nul\0x",
    "/*/",
]
PRINTS_NAMES = """#include <stdio.h>
#include "features.h"
int main(void) {
    for (int n = 0; n < features_output_count; n++) printf("%s|", features_output(n)->name);
    printf("%s", features_input(0)->size_names[0]);
}
"""


@on_linux
@pytest.mark.slow
def test_names_stay_text(tmp_path):
    names = [*HOSTILE, "x" * 9000]
    graph = hy.trace(lambda x: [x + n for n in range(len(names))], X, dynamic=[{0: HOSTILE[0]}], output_names=names)
    hy.compile(graph).export(tmp_path / "features", isa="generic")
    assert (tmp_path / "features" / "features.h").read_bytes().isascii()
    (tmp_path / "features" / "main.c").write_text(PRINTS_NAMES)
    for language in (["-std=c89", "-trigraphs"], ["-x", "c++", "-std=c++11"]):
        execute(*compiler(), *STRICT, *language, "-fsyntax-only", "features/features.h", cwd=tmp_path)
    printed = subprocess.check_output(link(tmp_path / "features", "main.c", "libfeatures.a")).decode()
    assert printed == "|".join([*names, HOSTILE[0]]).replace("\0", "\\x00")


@on_linux
@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".hyb", ".pt2"])
def test_the_command_needs_no_compiler(suffix, tmp_path):
    path, graph = tmp_path / f"2 my-net{suffix}", hy.trace(hy.tanh, X)
    if suffix == ".pt2":
        import torch

        torch.export.save(torch.export.export(torch.nn.Tanh(), (torch.tensor(X),)), path)
    else:
        hy.onnx.save(graph, path) if suffix == ".onnx" else hy.compile(graph).save(path)
    command = ["env", "PATH=", f"PYTHONPATH={HERE.parents[1]}", sys.executable, "-m", "hybrid", "export", path]
    said = json.loads(execute(*command, "-o", "out", "--isa", "sse,avx2", "--embed", "--json", cwd=tmp_path).stdout)
    assert (said["name"], said["variants"], len(said["files"])) == ("model_2_my_net", ["avx2", "sse"], 4)
    example = link(tmp_path / "out", "-O2", "example.c", "libmodel_2_my_net.a")
    assert_close(through_example(example, X)[0], np.tanh(X))


def test_the_command_refuses_before_it_reads_the_model(tmp_path, capsys):
    assert main(["export", "absent.onnx", "-o", str(tmp_path / "out"), "--isa", "mmx"]) == 1
    assert "isa: expected some of" in capsys.readouterr().err and not contents(tmp_path)
