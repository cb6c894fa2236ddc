"""The commands, their output and their exit codes."""

import io
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import hybrid as hy
from hybrid.cli import main
from hybrid.serve import Limits
from tests.compiler.guarded import ISAS, assert_close, normal

A, B = normal(3, 4), normal(3, 4, seed=1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    graph = hy.trace(lambda a, b: (a - b, a.log()), A, B, dynamic=[{0: "batch"}] * 2, output_names=["file", "log"])
    hy.onnx.save(graph, folder / "model.onnx")
    hy.compile(graph).save(folder / "model.hyb")
    hy.compile(lambda x: x * 2, A).save(folder / "double.hyb", targets=[])
    np.save(folder / "a.npy", A)
    np.save(folder / "b=1.npy", np.asfortranarray(B.astype(">f8")))
    np.save(folder / "objects.npy", np.array([{}]))
    np.savez_compressed(folder / "named.npz", b=B, a=A)
    np.savez(folder / "unnamed.npz", A, B)
    (folder / "cut.npz").write_bytes((folder / "named.npz").read_bytes()[:-30])
    (folder / "cut.hyb").write_bytes((folder / "model.hyb").read_bytes()[:-30])
    return folder


@pytest.fixture
def hybrid(files, capsys, monkeypatch):
    """Gives the exit code, and the standard output and error."""
    monkeypatch.chdir(files)

    def run(line, *more):
        try:
            code = main([*line.split(), *map(str, more)])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


def result_of(outcome):
    code, output, errors = outcome
    assert (code, errors) == (0, "")
    return json.loads(output, parse_constant=pytest.fail)


def test_compile(hybrid, tmp_path):
    result = result_of(hybrid("compile model.onnx --size batch=3 --targets neon,generic --json -o", tmp_path / "m.hyb"))
    assert result["inputs"][0] == {"name": "a", "dtype": "float32", "shape": [3, 4]}
    assert (result["targets"], result["bytes"]) == (["neon", "generic"], (tmp_path / "m.hyb").stat().st_size)
    assert_close(hy.Program.load(tmp_path / "m.hyb", trust=True, isa="generic")(A, B)[0], A - B)
    code, output, _ = hybrid("compile model.onnx --precision int8 --shape a=n,4 -o", tmp_path / "m.hyb")
    assert (code, "a: float32[n, 4]" in output, ISAS[0] in output) == (0, True, True)
    assert hy.Program.load(tmp_path / "m.hyb").precision == "int8"


@pytest.mark.parametrize(
    "inputs", ["a.npy b=1.npy", "b=b=1.npy a=a.npy", "a.npy b=b=1.npy", "named.npz", "unnamed.npz"]
)
def test_run_takes_inputs_in_each_form(hybrid, tmp_path, inputs):
    code, output, _ = hybrid(f"run model.hyb {inputs} -o", tmp_path / "out.npz")
    assert (code, "float32[3, 4]" in output) == (0, True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["file"], A - B)


def test_run_gives_json_or_one_array(hybrid, tmp_path):
    difference, log = result_of(hybrid("run model.onnx named.npz --json --threads 1 --isa generic"))["outputs"]
    assert difference == {"name": "file", "dtype": "float32", "shape": [3, 4], "data": (A - B).tolist()}
    assert [[x == "NaN" for x in row] for row in log["data"]] == (A < 0).tolist()
    code, _, errors = hybrid("run double.hyb --trust a.npy -o", tmp_path / "out.npy")
    assert (code, errors.count("\n"), errors.startswith("hybrid run: warning: the file has no machine")) == (0, 1, True)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), A * 2)


def test_inspect_spells_nan_as_run_does(hybrid, files):
    name = hy.onnx.load(files / "model.onnx").results[1].origin.source
    (log,) = result_of(hybrid("inspect model.onnx named.npz --json --value", name))["values"].values()
    assert [x == "NaN" for x in log["data"]] == (A < 0).ravel().tolist()


def test_bench(hybrid):
    result = result_of(hybrid("bench model.hyb --size batch=7 --seconds 0.05 --json"))
    assert result["inputs"] == {"a": [7, 4], "b": [7, 4]}
    assert list(result["latency_ms"]) == ["min", "p50", "p90", "p99", "max"]
    assert list(result["latency_ms"].values()) == sorted(result["latency_ms"].values())
    assert 0.05 <= result["calls"] / result["calls_per_second"] < 40
    assert "a: [3, 4]" in hybrid("bench model.hyb named.npz --seconds 0.01")[1]


def test_info(hybrid):
    result = result_of(hybrid("info --json"))
    assert result["cpu"] == {"isa": ISAS[0], "supported_isas": list(ISAS), "threads": hy.cpu.default_threads()}
    assert [each["name"] for each in result["adapters"]] == [each.name for each in hy.gpu.adapters()]
    assert (result["cache"]["folder"], result["cache"]["kernels"] > 0) == (os.environ["HYBRID_CACHE_DIR"], True)


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("", 2, "required: COMMAND"),
        ("run model.hyb --threads 0", 2, "whole number above 0"),
        ("compile model.onnx --size batch", 2, "NAME=COUNT"),
        ("compile model.onnx --shape a=-1,4", 2, "expected counts and names"),
        ("compile .", 1, "ends in .hyb"),
        ("bench model.hyb --seconds nan", 2, "expected a number"),
        ("serve model.hyb --port 70000", 2, "expected a port"),
        ("serve model.hyb --host=", 2, "expected an address"),
        ("compile absent.onnx", 1, "absent.onnx"),
        ("compile model.onnx -o model.onnx", 1, "ends in .hyb"),
        ("compile model.onnx -o absent/m.hyb", 1, "folder that exists"),
        ("compile model.onnx --targets mips -o new.hyb", 1, "targets: expected"),
        ("compile model.onnx --precision int4 -o new.hyb", 1, "precision: expected"),
        ("compile model.onnx --size rows=1 -o new.hyb", 1, "no dimension 'rows'"),
        ("compile model.hyb --size batch=1 -o new.hyb", 1, "keeps its sizes"),
        ("run a.npy", 1, "ends in .hyb, .onnx or .pt2"),
        ("run cut.hyb named.npz", 1, "truncated"),
        ("run model.hyb a.npy", 1, "expected the inputs (a: float32[batch, 4], b:"),
        ("run model.hyb named.npz a=a.npy", 1, "given twice"),
        ("run model.hyb absent.npy", 1, "absent.npy: No such file"),
        ("run model.hyb cut.npz", 1, "cut.npz cannot be read"),
        ("run model.hyb model.onnx", 1, "no .npy or .npz file"),
        ("run double.hyb objects.npy", 1, "objects.npy cannot be read"),
        ("run model.hyb named.npz -o new.npy", 1, "need an .npz file"),
        ("bench model.hyb --size rows=2", 1, "no dimension 'rows'"),
        ("bench model.hyb --size batch=9000000000000000000", 1, "past the limit"),
        ("serve model.hyb model.onnx", 1, "would both be served as 'model'"),
        ("serve model.hyb --token-file absent", 1, "absent: No such file"),
    ],
)
def test_an_error_is_one_line(hybrid, files, line, code, cause):
    before = set(files.iterdir())
    actual, output, errors = hybrid(line)
    assert (actual, output, errors.count("\n")) == (code, "", 1)
    assert cause in errors
    assert set(files.iterdir()) == before


def test_an_error_as_json(hybrid):
    code, output, _ = hybrid("run cut.hyb --json")
    assert (code, json.loads(output)["type"]) == (1, "FormatError")


def test_a_port_that_is_taken(hybrid):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, _, errors = hybrid("serve model.hyb --port", taken.getsockname()[1])
    assert (code, "in use" in errors) == (1, True)


def test_names_from_a_file_cannot_drive_the_terminal(hybrid, tmp_path):
    hy.compile(hy.trace(hy.neg, A, input_names=["\x1b[2J"], output_names=["\x1b]0;\x07"])).save(tmp_path / "m.hyb")
    for outcome in (hybrid("run", tmp_path / "m.hyb", "a.npy"), hybrid("run", tmp_path / "m.hyb")):
        assert "\\x1b" in "".join(outcome[1:]) and "\x1b" not in "".join(outcome[1:])


def test_help_states_the_real_limits(hybrid):
    text, limits = " ".join(hybrid("serve --help")[1].split()), Limits()
    for value in (
        limits.max_batch,
        limits.max_queue,
        f"{limits.max_body_bytes >> 20} MiB",
        f"{limits.max_tensor_bytes >> 30} GiB",
    ):
        assert f"(default: {value})" in text


@pytest.mark.skipif(sys.platform == "win32", reason="no pseudo-terminals")
def test_progress_shows_on_a_terminal_and_stays_out_of_the_result(files):
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "hybrid", "run", files / "model.hyb", files / "named.npz", "--trust", "--json"]
    output = subprocess.check_output(command, stderr=terminal, env={**os.environ, "TERM": "xterm"})
    os.close(terminal)
    with open(screen, "rb", 0) as shown:
        assert b"loading" in shown.read(4096)
    assert len(json.loads(output)["outputs"]) == 2


def test_no_command_overwrites_its_own_input(hybrid, files, tmp_path, monkeypatch):
    for name in ("model.onnx", "model.hyb", "a.npy", "named.npz"):
        (tmp_path / name).write_bytes((files / name).read_bytes())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hybrid.onnx.saving.MAX_INLINE_BYTES", 0)
    hy.onnx.save(hy.trace(hy.nn.Linear(4, 300), A), "split.onnx")
    os.symlink("model.onnx", "link.hyb")
    os.symlink(".", "here")
    os.link("model.onnx", "hard.json")
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    for line in (
        "inspect model.onnx --html model.onnx",
        f"inspect model.onnx --trace ../{tmp_path.name}/./model.onnx",
        "inspect model.onnx --export hard.json",
        "inspect here/model.hyb --html model.hyb",
        "inspect model.hyb named.npz --html named.npz",
        "inspect split.onnx --html split.onnx.data",
        "inspect model.onnx --trace new.json --export here/new.json",
        "compile model.onnx -o link.hyb",
        "compile model.hyb",
        "run model.hyb named.npz -o here/named.npz",
        "run split.onnx x=a.npy -o a.npy",
    ):
        code, _, errors = hybrid(line)
        assert (code, "would overwrite" in errors) == (1, True), line
    assert {path: path.read_bytes() for path in tmp_path.glob("*.*")} == before
    assert hybrid("inspect split.onnx --export hard.json")[0] == 0


def test_names_that_a_pipe_cannot_encode_are_escaped(tmp_path, monkeypatch):
    graph = hy.trace(lambda x: -x, A, dynamic=[{0: "批"}], input_names=["вход"], output_names=["é出"])
    hy.onnx.save(graph, path := tmp_path / "模型.onnx")
    for command in (["compile"], ["bench", "--seconds", "0.01"], ["inspect", "--show", "summary", "--show", "graph"]):
        monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
        assert main([*command, str(path)]) == 0
        assert rb"\u0432\u0445\u043e\u0434" in sys.stdout.buffer.getvalue()
