import json

import numpy as np
import onnx
import pytest

import hybrid as hy
from hybrid.cli import main
from tests.inspection.models import HOSTILE, hostile_graph, images, net_graph


@pytest.fixture(scope="module")
def folder(tmp_path_factory, program):
    folder = tmp_path_factory.mktemp("models")
    program.save(folder / "net.hyb")
    hy.onnx.save(net_graph(), folder / "net.onnx")
    np.save(folder / "x.npy", images(3))
    return folder


@pytest.fixture
def command(folder, capsys, monkeypatch):
    monkeypatch.chdir(folder)

    def run(line, code=0):
        assert main(["inspect", *line.split()]) == code
        out, err = capsys.readouterr()
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + err

    return run


@pytest.mark.parametrize("model", ["net.onnx", "net.hyb"])
def test_the_summary_follows_sizes_and_input_files(command, model):
    assert "image: float32[batch, 3, 8, 8]" in command(model)
    flops = [command(f"{model} {rest} --json")["summary"]["flops"] for rest in ("", "--size batch=5", "x.npy")]
    assert flops == [flops[0], 5 * flops[0], 3 * flops[0]]


def test_a_saved_program_keeps_its_provenance(command, program):
    assert "blocks.0.norm" in command("net.hyb --kernel 2 --trust")
    saved, traced = command("net.hyb --kernel 2").strip(), str(hy.inspect.kernels(program, 2))
    assert "blocks.0.conv  models.py:23" in saved
    assert saved[saved.index("  slot") :] == traced[traced.index("  slot") :]


def test_a_trusted_file_can_be_inspected(command):
    shown = command("net.hyb --trust --json --show summary --show profile --show compare --show llvm --kernel 0")
    assert len(shown["profile"]["kernels"]) == 8 and shown["compare"]["first"] is None


def test_each_view(command, program):
    views = ["graph", "kernels", "fusion", "memory", "llvm", "asm", "profile", "compare"]
    shown = command(f"net.hyb --kernel 7 --json {' '.join(f'--show {view}' for view in views)}")
    assert list(shown) == views and shown["asm"] == program.source("asm", 7)
    assert len(shown["profile"]["kernels"]) == 8 and shown["compare"]["first"] is None
    assert "softmax(" in command("net.hyb --show graph") and "exp(" in command("net.hyb --after expand")


def test_files(command, folder):
    assert command("net.onnx --html r.html --trace t.json --export g.dot --after fold").count("wrote") == 3
    assert '"title":"net.onnx"' in (folder / "r.html").read_text() and " softmax" not in (folder / "g.dot").read_text()
    assert len(json.loads((folder / "t.json").read_text())["traceEvents"]) > 8


def test_an_onnx_nodes_value_by_its_name(command, program):
    (name,) = (node.name for node in onnx.load("net.onnx").graph.node if node.op_type == "Softmax")
    value = command(f"net.onnx x.npy --value {name} --json")["values"][name]
    np.testing.assert_allclose(np.reshape(value["data"], value["shape"]), program(images(3)), atol=1e-6)


def test_a_divergence_sets_the_exit_code(command):
    line = "net.hyb --precision int8 --against precision=float32"
    assert "no kernel diverges" in command(line)
    assert "head.2) first diverges" in command(f"{line} --tolerance 1e-6", 1)


def test_a_model_that_cannot_be_compiled(command):
    body = "a = Relu(x) b = Relu(a) c = NonZero(b) y = my.Frobnicate(c)"
    model = onnx.parser.parse_model(f'<opset_import: ["": 20, "my": 1]> m (float[2] x) => (float[2] y) {{ {body} }}')
    onnx.save(model, "odd.onnx")
    result = command("odd.onnx --json", 1)
    assert result["operators"] == {"Relu": 2, "NonZero": 1, "my.Frobnicate": 1}
    assert result["unsupported"]["my.Frobnicate"] == 1 and "Relu" not in result["unsupported"]
    model.graph.node[-1].op_type = HOSTILE
    onnx.save(model, "odd.onnx")
    text = command("odd.onnx", 1)
    assert "2  Relu" in text and "not supported" in text and text.replace("\n", "").isprintable()


def test_a_saved_program_that_the_gpu_cannot_compile_and_a_damaged_one(command, folder, gpu):
    hy.compile(hy.exp, np.ones(3, np.float64)).save("wide.hyb")
    assert command("wide.hyb --device gpu --json", 1)["operators"] == {"input": 1, "exp": 1}
    (folder / "cut.hyb").write_bytes((folder / "wide.hyb").read_bytes()[:-9])
    assert "cannot load cut.hyb" in command("cut.hyb", 1)


def test_names_cannot_drive_the_terminal(command):
    hy.compile(hostile_graph()).save("hostile.hyb")
    views = ["summary", "graph", "kernels", "fusion", "memory", "llvm", "profile", "compare"]
    text = command(f"hostile.hyb {' '.join(f'--show {view}' for view in views)}")
    assert r"\x1b[2J" in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("absent.onnx", "No such file"),
        ("x.npy", "ends in .hyb, .onnx or .pt2"),
        ("net.hyb --after nothing", "expected one of traced, expand"),
        ("net.hyb --kernel 8", "a number below 8"),
        ("net.hyb --show wgsl", "a CPU program has the sources"),
        ("net.hyb --size rows=2", "no dimension 'rows'"),
        ("net.hyb x.npy --size batch=2", "--size does not go with them"),
        ("net.hyb --html absent/report.html", "a folder that exists"),
        ("net.hyb --value nothing", "no value is named"),
    ],
)
def test_errors_take_one_line(command, line, message):
    text = command(line, 1)
    assert message in text and text.count("\n") == 1


def test_strings_are_shown_as_strings(command, folder):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 4]>
        translate (string[n] word) => (string[n] german, int64[n] legs) {
            german = ai.onnx.ml.LabelEncoder <keys_strings = ["cat"], values_strings = ["Katze"]> (word)
            legs = ai.onnx.ml.LabelEncoder <keys_strings = ["cat"], values_int64s = [4]> (word)
        }""")
    onnx.save(model, folder / "words.onnx")
    np.save(folder / "words.npy", ["eel", "cat"])
    assert "word: string[2]\n['eel' 'cat']" in command("words.onnx words.npy --value word")
    found = command("words.onnx words.npy --value german --value legs --json")["values"]
    assert found["german"] == {"dtype": "string", "shape": [2], "data": ["_Unused", "Katze"]}
    assert found["legs"]["data"] == [-1, 4]
    assert hy.inspect.values(hy.onnx.load(folder / "words.onnx"), "word", ["owl"])["word"].tolist() == ["owl"]
