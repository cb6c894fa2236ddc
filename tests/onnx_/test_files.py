"""Reading files: every way to store a tensor, and a quick, clear error for each kind of bad model."""

import random
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from hybrid.onnx import importer
from hybrid.onnx.element_types import CODES
from tests.onnx_.support import LOCAL, assert_close, loaded, model_from, written

WEIGHT = np.arange(600, dtype=np.float32).reshape(20, 30)


def linear():
    return model_from("(float[n, 20] x) => (float[n, 30] y) { m = MatMul(x, w)\n y = Softmax<axis = 1>(m) }", w=WEIGHT)


def weights_of(graph):
    return [node.weight.read() for node in graph.nodes if node.op == "constant"]


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dtype", CODES, ids=str)
def test_every_encoding_of_a_tensor(dtype, raw, tmp_path):
    values = np.array([[*dtype.limits, 1], [0, 100, 127]], dtype.numpy)
    model = model_from("() => (y) { y = Identity(w) }")
    model.graph.initializer.append(
        helper.make_tensor("w", CODES[dtype], (2, 3), values.tobytes() if raw else values.ravel(), raw)
    )
    assert_close(interpret(loaded(model, tmp_path), []), [values], share=0)


def test_loading_imports_neither_onnx_nor_ml_dtypes(tmp_path):
    script = """if True:
        import sys, hybrid
        assert "hybrid.onnx" not in sys.modules
        hybrid.onnx.load(sys.argv[1])
        assert not {"onnx", "ml_dtypes", "google.protobuf"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, written(linear(), tmp_path)], check=True)


def test_weights_are_copied_once_and_outlive_the_file(tmp_path):
    weight = np.ones((2000, 2000), np.float32)
    path = written(model_from("(float[n, 2000] x) => (y) { y = Gemm<transB = 1>(x, w) }", w=weight), tmp_path)
    load = hy.onnx.load
    tracemalloc.start()
    graph = load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.1 * weight.nbytes  # its one copy is in pages of its own, which are not traced
    path.write_bytes(bytes(path.stat().st_size))
    assert_close(weights_of(graph), [weight])


def with_external_data(folder, **entries):
    folder.mkdir()
    path = folder / "model.onnx"
    onnx.save(linear(), path, save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    return written(model, folder)


def test_external_data(tmp_path):
    assert_close(weights_of(hy.onnx.load(with_external_data(tmp_path / "model"))), [WEIGHT])


def test_external_data_in_a_download_cache_of_links(tmp_path):
    """Hugging Face's cache keeps the files under hashes in one folder, and links to them by name from another."""
    blob, snapshot = with_external_data(tmp_path / "blobs"), tmp_path / "snapshot"
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to(blob.rename(blob.with_name("1a2b")))
    (snapshot / "weights.bin").symlink_to(blob.with_name("weights.bin").rename(blob.with_name("3c4d")))
    assert_close(weights_of(hy.onnx.load(snapshot / "model.onnx")), [WEIGHT])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "other.bin"}, "'other.bin' of tensor 'w' is missing"),
        ({"location": ""}, "is missing"),
        ({"location": "../secret.bin"}, "outside the model's folder"),
        ({"location": "link.bin"}, "outside the model's folder"),
        ({"location": "ABSOLUTE"}, "outside the model's folder"),
        ({"location": "a\0b"}, "cannot be read"),
        ({"offset": "8"}, "it has 2,400 bytes, too few for 2,400 from byte 8"),
        ({"offset": "-1"}, "too few"),
        ({"offset": "ten"}, "cannot be read"),
        ({"length": "4"}, "declares 2,400 bytes, but holds 4"),
    ],
)
def test_bad_external_data(entries, message, tmp_path):
    secret = tmp_path / "secret.bin"
    secret.write_bytes(WEIGHT.tobytes())
    path = with_external_data(tmp_path / "model", **{k: v.replace("ABSOLUTE", str(secret)) for k, v in entries.items()})
    path.with_name("link.bin").symlink_to(secret)
    with pytest.raises(hy.FormatError, match=message):
        hy.onnx.load(path)


def test_external_data_that_is_a_git_lfs_pointer(tmp_path):
    path = with_external_data(tmp_path / "model")
    path.with_name("weights.bin").write_bytes(POINTER)
    with pytest.raises(hy.FormatError, match=r"'weights.bin'.*Git LFS pointer"):
        hy.onnx.load(path)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90387606\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER, "is a Git LFS pointer"),
        (b"", "is not an ONNX model: it is empty"),
        (b"<!DOCTYPE html><html>Not found</html>", "is not an ONNX model"),
        (b"PK\x03\x04" + bytes(99), "is not an ONNX model"),
        (b'{"architectures": ["BertModel"]}', "is not an ONNX model"),
        (onnx.numpy_helper.from_array(WEIGHT).SerializeToString(), "is not an ONNX model"),
    ],
    ids=["pointer", "empty", "page", "zip", "json", "tensor"],
)
def test_a_file_that_is_no_model(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(hy.FormatError, match=f"model.onnx {message}"):
        hy.onnx.load(tmp_path / "model.onnx")


def test_paths_that_are_no_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        hy.onnx.load(tmp_path / "model.onnx")
    with pytest.raises(hy.ArgumentError, match="its bytes or a ModelProto, got GraphProto"):
        hy.onnx.load(linear().graph)


def test_a_file_cut_anywhere_is_called_truncated(tmp_path):
    model = linear()
    del model.opset_import[1]
    content, path = model.SerializeToString(), tmp_path / "model.onnx"
    for length in [*range(3, 99), *range(len(content) - 99, len(content))]:
        path.write_bytes(content[:length])
        with pytest.raises(hy.FormatError, match="is truncated"):
            hy.onnx.load(path)


def test_damage_anywhere_gives_a_graph_or_our_error(tmp_path):
    text = """(float[n, 2, 4, 4] x) => (y) {
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, w)
        p = MaxPool<kernel_shape = [2, 2]>(c)
        s = Shape<end = 1>(p)
        t = Concat<axis = 0>(s, rest)
        r = Reshape(p, t)
        a, b = Split<axis = 1, num_outputs = 2>(r)
        y = local.f<k = 1>(a)
    }"""
    function = f"{LOCAL} f <k> (x) => (y) {{ y = Softmax<axis: int = @k>(x) }}"
    content = model_from(text + function, w=np.ones((2, 2, 1, 1), "f"), rest=[-1]).SerializeToString()
    pick, refused = random.Random(0), 0
    for _ in range(1000):
        damaged = bytearray(content)
        damaged[pick.randrange(len(content))] = pick.choice([0, 1, 2, 7, 127, 255, pick.randrange(256)])
        (tmp_path / "model.onnx").write_bytes(damaged)
        try:
            hy.onnx.load(tmp_path / "model.onnx")
        except hy.Error:
            refused += 1
    assert 500 < refused < 1000


def test_one_error_lists_all_that_is_unsupported(tmp_path):
    text = f"""(float[2] x, bool c) => (y) {{
        a = ImageDecoder(x)
        b = com.microsoft.BeamSearch(x)
        d = ImageDecoder(a)
        e = Relu<mystery = 1>(d)
        f = local.f(e)
        y = If(c) <then_branch = t () => (r) {{ r = Missing(x) }}, else_branch = u () => (r) {{ r = Neg(x) }}>
    }} {LOCAL} f (x) => (y) {{ y = RegexFullMatch(x) }}"""
    with pytest.raises(hy.UnsupportedError) as caught:
        loaded(model_from(text), tmp_path)
    assert str(caught.value) == (
        "the model uses operators that are not supported: ImageDecoder (2 nodes), Missing (1 node), "
        "RegexFullMatch (1 node), Relu with the attribute 'mystery' (1 node), com.microsoft.BeamSearch (1 node)"
    )


def doubling_functions(depth):
    calls = (f"{LOCAL} f{n} (x) => (y) {{ t = local.f{n + 1}(x)\n y = local.f{n + 1}(t) }}" for n in range(depth))
    return f"(float[1] x) => (y) {{ y = local.f0(x) }} {' '.join(calls)} {LOCAL} f{depth} (x) => (y) {{ y = Neg(x) }}"


def nested_ifs(depth):
    body = "y0 = Neg(x)"
    for n in range(depth):
        branch = f"g () => (y{n}) {{ {body} }}"
        body = f"y{n + 1} = If(c) <then_branch = {branch}, else_branch = h () => (z) {{ z = Abs(x) }}>"
    return f"(float[1] x, bool c) => (y{depth}) {{ {body} }}"


def repeated(start, step, end):
    """`step` 60 times over, from one value to the next."""
    steps = "\n".join(step.format(old=f"v{n}", new=f"v{n + 1}") for n in range(60))
    return f"(float[n, 3] x) => (y) {{ v0 = {start}\n {steps}\n y = {end} }}"


# fmt: off
BAD_MODELS = {
    "cycle": ("(float[1] x) => (y) { [p] a = Add(x, y)\n [q] y = Neg(a) }", hy.FormatError, "cycle: '[pq]' -> '[pq]'"),
    "node that reads itself": ("(float[1] x) => (y) { y = Add(x, y) }", hy.FormatError, "cycle"),
    "undefined value": ("(float[1] x) => (y) { y = Add(x, z) }", hy.FormatError, "nothing defines the value 'z'"),
    "undefined output": ("(float[1] x) => (z) { y = Neg(x) }", hy.FormatError, "nothing defines the value 'z'"),
    "value defined twice": ("(float[1] x) => (y) { y = Neg(x)\n y = Abs(x) }", hy.FormatError, "defined twice"),
    "no outputs": ("(float[1] x) => () { y = Neg(x) }", hy.FormatError, "one or more outputs"),
    "missing operand": ("(float[1] x) => (y) { y = Add(x) }", hy.FormatError, r"\(Add\) is malformed"),
    "missing attribute": ("(float[1] x) => (y) { y = Cast(x) }", hy.FormatError, "malformed.*'to'"),
    "surplus output": ("(float[1] x) => (y) { y, z = Neg(x) }", hy.FormatError, "gives 1 outputs, not 2"),
    "unknown mode": ('(float[1] x) => (y) { y = Gelu<approximate = "fast">(x) }', hy.FormatError, "one of 'none'"),
    "attribute of another kind": ('(float[1] x) => (y) { y = ReduceSum<keepdims = "no">(x) }', hy.FormatError,
                                  "keepdims: expected int"),
    "mixed types": ("(float[1] x, int64[1] i) => (y) { y = Add(x, i) }", hy.DTypeError, "float32 and int64"),
    "mixed shapes": ("(float[2, 3] a, float[3, 2] b) => (y) { y = Add(a, b) }", hy.ShapeError, r"\[2, 3\].*\[3, 2\]"),
    "wrong output type": ("(float[1] x) => (int64[1] y) { y = Neg(x) }", hy.FormatError, "declared with another"),
    "strings": ("(string[1] x) => (y) { y = Neg(x) }", hy.UnsupportedError, "not supported for strings"),
    "sequence input": ("(seq(float[1]) x) => (y) { y = Identity(x) }", hy.UnsupportedError, "is a sequence"),
    "absurd input": ("(float[9999999, 9999999] x) => (y) { y = Neg(x) }", hy.FormatError, "'x' .* past the limit"),
    "absurd result": ("() => (y) { s = Constant<value_ints = [9999999, 9999999]>()\n y = ConstantOfShape(s) }",
                      hy.FormatError, "ConstantOfShape.*past the limit"),
    "absurd shape operand": ("(float[1] x) => (y) { s = Constant<value_ints = [999999999]>()\n"
                             "t = ConstantOfShape<value = int64[1] {1}>(s)\n y = Reshape(x, t) }",
                             hy.UnsupportedError, "past the limit of 4096"),
    "absurd work for a shape": ("(float[1] x) => (y) { a = Constant<value_int = 1>()\n"
                                "b = Constant<value_int = 9999999999>()\n r = Range(a, b, a)\n s = ReduceMin(r)\n"
                                "y = Reshape(x, s) }", hy.UnsupportedError, "past the limit"),
    "absurd window": ("(float[1, 1, 2] x) => (y) {"
                      "y = MaxPool<kernel_shape = [99999999999], pads = [99999999998, 0]>(x) }",
                      hy.FormatError, "past the limit"),
    "sizes squared again and again": (repeated("Shape(x)", "{new} = Mul({old}, {old})", "Squeeze(x, v60)"),
                                      hy.UnsupportedError, "not known at import"),
    "shapes squared again and again": (repeated("ArgMax<axis = 1, keepdims = 0>(x)",
                                                "s{old} = Shape({old})\n {new} = Tile({old}, s{old})", "Neg(v60)"),
                                       hy.UnsupportedError, "limit of 256 factors"),
    "recursion": (f"(float[1] x) => (y) {{ y = local.f(x) }} {LOCAL} f (x) => (y) {{ y = local.f(x) }}",
                  hy.FormatError, "'local.f' calls itself"),
    "a billion calls": (doubling_functions(30), hy.UnsupportedError, "past the limit of 500,000 nodes"),
    "deep functions": (doubling_functions(40), hy.UnsupportedError, "deeper than the limit of 32"),
}
# fmt: on


@pytest.mark.parametrize("name", BAD_MODELS)
def test_bad_model(name, tmp_path):
    text, error, message = BAD_MODELS[name]
    with pytest.raises(error, match=message):
        loaded(model_from(text), tmp_path)


def test_nested_loops_take_little_work(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "MAX_NODES", 4000)
    body = "y0 = Add(t0, x)"
    for n in range(6):
        step = f"g (int64 i{n}, bool c{n}, float[1] t{n}) => (c{n}, y{n}) {{ {body} }}"
        body = f"y{n + 1} = Loop(four, , t{n + 1}) <body = {step}>"
    graph = loaded(model_from(f"(float[1] x, float[1] t6) => (y6) {{ {body} }}", four=np.int64(4)), tmp_path)
    assert hy.compile(graph)([1], [0]) == 4**6


def test_nested_branches_take_little_work(tmp_path, monkeypatch):
    monkeypatch.setattr(importer, "MAX_NODES", 2000)
    graph = loaded(model_from(nested_ifs(20)), tmp_path)
    assert_close(interpret(graph, [np.ones(1, "f"), np.array(True)]), [-np.ones(1, "f")])


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        ([1 << 40, 1 << 40], "past the limit"),
        ([1 << 15, 1 << 15], "declares 4,294,967,296 bytes, but holds 2,400"),
        ([-20, -30], "negative size"),
        ([1] * 40, "40 axes"),
    ],
)
def test_a_weight_of_an_absurd_declared_size(dims, message, tmp_path):
    model = linear()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(hy.FormatError, match=f"tensor 'w'.*{message}"):
        loaded(model, tmp_path)


@pytest.mark.parametrize(("opset", "message"), [(6, "Add of opset 6, from before"), (99, "opset 99; the newest")])
def test_opsets_out_of_range(opset, message, tmp_path):
    with pytest.raises(hy.UnsupportedError, match=message):
        loaded(model_from("(float[1] x) => (y) { y = Add(x, x) }", opset), tmp_path)


def test_names_stay_text(tmp_path):
    model, hostile = linear(), '"); \x1b[2J%s{0}\n'
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = hostile
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = hostile
    assert hy.compile(loaded(model, tmp_path))(**{hostile: np.ones((3, 20))}).shape == (3, 30)
    model.graph.node[1].op_type = hostile
    with pytest.raises(hy.UnsupportedError) as caught:
        loaded(model, tmp_path)
    assert str(caught.value).isprintable()
