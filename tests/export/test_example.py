"""The example program, under AddressSanitizer: every type, and files that are wrong."""

import io

import numpy as np
import pytest

import hybrid as hy
from hybrid.ir.base.dtypes import DTYPES
from tests.compiler.guarded import normal
from tests.export.support import SANITIZED, STRICT, execute, link, on_linux, through_example
from tests.onnx_.support import model_from, written

pytestmark = [on_linux, pytest.mark.slow]
X = normal(2, 3, 4)


def example_of(program, folder):
    program.export(folder, name="model", isa="sse")
    return link(folder, *SANITIZED, *STRICT, "-Wconversion", "-O1", "example.c", "libmodel.a")


def test_every_type(tmp_path):
    arrays = [np.abs(X * 9).astype(dtype.numpy) for dtype in DTYPES.values()]
    example = example_of(hy.compile(lambda *xs: [x.flip(2) for x in xs], *arrays), tmp_path)
    wide = [np.abs(X * 9) if x.dtype.name == "bfloat16" else np.asfortranarray(x) for x in arrays]
    for given in (arrays, wide):
        for actual, x in zip(through_example(example, *given), arrays, strict=True):
            expected = x.astype(np.float32) if x.dtype.name == "bfloat16" else x
            np.testing.assert_array_equal(actual, expected[..., ::-1], strict=True)


def test_a_model_without_inputs(tmp_path):
    graph = hy.onnx.load(written(model_from("() => (y) { y = Constant<value = float {7}>() }"), tmp_path))
    assert through_example(example_of(hy.compile(graph), tmp_path)) == [7]


def test_strings(tmp_path):
    words = np.array(["ä", "b", "new", "", "模型😀", "new", "zebra"])
    encoder = 'ai.onnx.ml.LabelEncoder<keys_strings = ["zebra", "ä", "b"], values_strings = ["模", "A", "😀"]>'
    model = model_from(f"(string[n] x) => (y, z) {{ y = {encoder}(x) z = Identity(x) }}")
    model.opset_import.add(domain="ai.onnx.ml", version=4)
    program = hy.compile(hy.onnx.load(written(model, tmp_path)))
    results = through_example(example_of(program, tmp_path), words)
    assert [each.tolist() for each in results] == [each.tolist() for each in program(words)]
    assert results[0][0] == "A" and results[1].tolist() == words.tolist()


def saved(array, version=None):
    np.lib.format.write_array(stream := io.BytesIO(), array, version)
    return stream.getvalue()


def with_header(text):
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode() + X.tobytes()


def test_wrong_files_and_command_lines(tmp_path):
    example = example_of(hy.compile(lambda x: x + 1, X, dynamic=[{0: "n"}]), tmp_path)
    np.testing.assert_array_equal(through_example(example, saved(X, (3, 0)))[0], X + 1)
    start = "{'descr': '<f4', 'fortran_order': True, 'shape': "
    cases = [
        (X.astype(np.float64), "expected float32[n, 3, 4], got float64"),
        (X[0], "got a rank of 2"),
        (X[:, :2], "got [2, 2, 4]"),
        (X.astype(">f4"), "little-endian"),
        (X.astype(np.complex64), "got '<c8'"),
        (np.array([{}]), "got '|O'"),
        (b"", "is no .npy file"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "its header has more than"),
        *((saved(X)[:end], "is cut short") for end in (10, 60, 128, -1)),
        (with_header("{'descr'"), "expected booleans"),
        (with_header("{'descr': '<"), "expected booleans"),
        (with_header("{'descr': '<f4'}"), "lacks 'shape'"),
        *((with_header(start + shape), "malformed") for shape in ("", "(2, 3", "(-1,)", f"({'9' * 30},)", "(1," * 99)),
        (with_header(start + f"({'1, ' * 99})"), "malformed"),
        (with_header(start + f"({2**40}, {2**40}, 4)"), "is cut short"),
        (with_header(start + f"({2**40}, {2**40}, 0)"), "expected float32[n, 3, 4]"),
    ]
    for content, message in cases:
        said = through_example(example, content, code=1)
        assert message in said and said.startswith("example: ") and said.count("\n") == 1
    assert "cannot read absent" in through_example(example, options=["absent"], code=1)
    assert "expected a count" in through_example(example, X, options=["--threads", "many"], code=1)
    for options in ([], ["--help"], ["a", "b"]):
        assert "usage:" in through_example(example, options=options, code=2)

    (elsewhere := tmp_path / "elsewhere").mkdir()  # the weights are found beside the program
    np.save(elsewhere / "x.npy", X)
    execute(example, "x.npy", cwd=elsewhere)
    (elsewhere / "output_0.npy").unlink()
    (elsewhere / "output_0.npy").mkdir()
    assert "cannot write output_0.npy" in execute(example, "x.npy", cwd=elsewhere, code=1).stderr
