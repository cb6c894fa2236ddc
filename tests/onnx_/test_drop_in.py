"""`hybrid.onnxruntime` beside ONNX Runtime itself: the same calls give the same results and the same errors."""

import queue
import subprocess
import sys

import numpy as np
import onnxruntime as real
import pytest
from onnx import helper, parser

import hybrid as hy
from hybrid import onnxruntime as ort
from tests.onnx_.support import model_from, written

X = np.float32([[1, -2], [3, 4], [0, 5]])
real.set_default_logger_severity(4)


def two_outputs():
    text = "(float[n, 2] x, float[2] w) => (float[n, 2] y, int64[?] top) {"
    text += "y = Mul(x, w) top = ArgMax<axis=1, keepdims=0>(y) }"
    model = model_from(text, w=np.float32([2, 3]))
    model.producer_name, model.doc_string, model.model_version, model.graph.doc_string = "me", "about", 4, "graph"
    helper.set_model_props(model, {"rate": "16000"})
    return model


def ml_model(text):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> main {text}')


def both(model):
    return [module.InferenceSession(model.SerializeToString()) for module in (ort, real)]


def spelled(value):
    """Equal only for equal types, shapes, elements and orders."""
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tolist()
    if isinstance(value, dict):
        return list(value.items())
    return (type(value), list(map(spelled, value))) if isinstance(value, list | tuple) else value


def outcome(session, names, feed):
    try:
        return spelled(session.run(names, feed))
    except Exception as error:
        return type(error).__name__


def check(model, *feeds):
    ours, theirs = both(model)
    for feed in (*feeds, *feeds):
        assert spelled(ours.run(None, feed)) == spelled(theirs.run(None, feed))
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        mine, other = ([(x.name, x.type) for x in getattr(each, method)()] for each in (ours, theirs))
        assert mine == other
    return ours


def test_descriptions():
    ours, theirs = both(two_outputs())
    for method in ("get_inputs", "get_overridable_initializers"):
        mine, other = ([(x.name, x.type, x.shape) for x in getattr(each, method)()] for each in (ours, theirs))
        assert mine == other != []
    assert [x.shape for x in ours.get_outputs()] == [["n", 2], [None]]
    assert vars(ours.get_modelmeta()) == {
        key: getattr(theirs.get_modelmeta(), key) for key in vars(ours.get_modelmeta())
    }
    assert ours.get_providers() == theirs.get_providers() == ort.get_available_providers()[:1]


def test_calls_that_work_and_calls_that_fail():
    ours, theirs = both(two_outputs())
    w = np.float32([1, -1])
    feeds = [{"x": X}, {"x": X, "w": w}, {"x": X}, {"x": X.tolist()}, {"x": X[::-1]}, {"x": X[:0]}, {}, {"w": w}]
    feeds += [{"x": X.astype(np.float64)}, {"x": X[0]}, {"x": X.T}, {"x": X, "z": X}, {"x": X, "w": X}]
    for feed in feeds:
        for names in (None, [], ["top"], ("top", "y"), ["nothing"]):
            assert outcome(ours, names, feed) == outcome(theirs, names, feed), (names, feed)


def test_what_the_declarations_do_not_say():
    one, row = np.float32([[2, 3]]), np.float32([1, 2, 3])
    add = model_from("(float[a, 2] x, float[b, 2] y) => (float[?, 2] z) { z = Add(x, y) }")
    session = check(add, {"x": X, "y": X}, {"x": X, "y": one}, {"x": one, "y": X}, {"x": X[:2], "y": one})
    assert len(session._variants._programs) == 3
    with pytest.raises(ort.Fail, match="Add"):
        session.run(None, {"x": X, "y": X[:2]})
    assert len(session._variants._programs) == 3
    check(model_from("(float[n] x, float[n] y) => (float[?] z) { z = Concat<axis=0>(x, y) }"), {"x": row, "y": row[:2]})
    check(model_from("(float[] x) => (float[] y) { y = Neg(x) }"), {"x": X}, {"x": row}, {"x": np.array(1, "f")})
    axes = model_from("(float[n, 2] x, int64[1] axis) => (float[] y) { y = ReduceSum(x, axis) }", axis=np.int64([0]))
    check(axes, {"x": X}, {"x": X, "axis": np.int64([1])}, {"x": X}, {"x": X, "axis": np.int64([0])})


def test_sequences_and_optionals():
    text = "(seq(float[]) s, float[n, 2] x) => (seq(float[]) t, seq(float[]) rows, seq(float[]) none) {"
    text += "t = SequenceInsert(s, x) rows = SplitToSequence(x) none = SequenceEmpty() }"
    check(model_from(text), {"s": [X[0], X], "x": X}, {"s": [X], "x": X[:2]})
    text = "(optional(float[2]) x) => (bool has, optional(float[2]) y) { has = OptionalHasElement(x) y = Identity(x) }"
    check(model_from(text), {"x": X[0]}, {"x": None}, {"x": X[1]})


def test_strings():
    text = """(string[n] a, string[n] b) => (bool[n] same, string[?] all) {
        same = Equal(a, b) known = Constant<value_strings=["k"]>() all = Concat<axis=0>(b, known, a) }"""
    check(ml_model(text), {"a": np.array(["k", "u", "ü"]), "b": np.array(["k", "v", "ü"], object)})
    with pytest.raises(ort.NotImplemented, match="strings"):
        ort.InferenceSession(ml_model("(string[n] a) => (float[n] y) { y = Cast<to=1>(a) }").SerializeToString())


def test_bindings_and_values():
    results = []
    for module, session in zip((ort, real), both(two_outputs()), strict=True):
        x, y, binding = module.OrtValue.ortvalue_from_numpy(X.copy()), np.zeros_like(X), session.io_binding()
        binding.bind_ortvalue_input("x", x)
        binding.bind_output("top")
        binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        x.update_inplace(-X)
        session.run_with_iobinding(binding)
        (top,) = session.run_with_ort_values(["top"], {"x": x})
        facts = top.shape(), top.data_type(), top.element_type(), top.device_name(), top.is_tensor(), top.numpy()
        results.append(spelled([y.copy(), binding.copy_outputs_to_cpu(), binding.get_outputs()[0].numpy(), facts]))
        binding.bind_input("x", "cpu", 0, np.float32, (2, 2), X.ctypes.data)
        with pytest.raises(RuntimeError):
            session.run_with_iobinding(binding)
    assert results[0] == results[1]


def test_options_are_honoured(tmp_path):
    options, path = ort.SessionOptions(), written(two_outputs(), tmp_path)
    options.intra_op_num_threads, options.optimized_model_filepath = 1, str(tmp_path / "again.onnx")
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_free_dimension_override_by_name("n", 3)
    session = ort.InferenceSession(path, options)
    assert (session._route.program.threads, session.get_inputs()[0].shape) == (1, [3, 2])
    path.unlink()  # a later variant still finds it
    assert session.run(["y"], {"x": X, "w": X[0]})[0].tolist() == (X * X[0]).tolist()
    options = ort.SessionOptions()
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(X[1]))
    session = ort.InferenceSession(tmp_path / "again.onnx", options)
    replies = queue.Queue()
    session.run_async(["y"], {"x": X}, lambda *reply: replies.put(reply), "mine")
    assert spelled(replies.get(timeout=30)) == spelled(([X * X[1]], "mine", ""))
    with pytest.raises(ort.Fail, match="terminate"):
        session.run(None, {"x": X}, ort.RunOptions(terminate=True))
    (tmp_path / "again.onnx").write_bytes(b"other")
    with pytest.raises(ort.Fail, match="has changed"):
        session.run(None, {"x": X, "w": X[0]})


def test_what_cannot_be_honoured_is_refused(tmp_path):
    content = two_outputs().SerializeToString()
    with pytest.raises(ort.NotImplemented, match="set_denormal_as_zero"):
        ort.SessionOptions().add_session_config_entry("session.set_denormal_as_zero", "1")
    with pytest.raises(AttributeError):
        ort.SessionOptions().intra_op_threads = 1
    with pytest.raises(ort.EPFail, match="CUDAExecutionProvider"):
        ort.InferenceSession(content, providers=["CUDAExecutionProvider"])
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        ort.InferenceSession(content, providers=[("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"])
    with pytest.raises(ort.NotImplemented, match="cuda"):
        ort.OrtValue.ortvalue_from_numpy(X, "cuda")
    with pytest.raises(ort.NoSuchFile):
        ort.InferenceSession(tmp_path / "absent.onnx")
    with pytest.raises(ort.InvalidProtobuf):
        ort.InferenceSession(content[:-9])
    with pytest.raises(ort.NotImplemented, match="Unknown"):
        ort.InferenceSession(model_from("(float[1] x) => (float[1] y) { y = Unknown(x) }").SerializeToString())
    with pytest.raises(hy.ArgumentError, match="already imported"):
        ort.install()


def test_the_interface_has_onnx_runtimes_names_and_defaults():
    for name in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        theirs = {key: int(value) for key, value in getattr(real, name).__members__.items()}
        assert dict(getattr(ort, name).__members__) == theirs
    for name in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, name)(), getattr(real, name)()
        values = {key: x for key in dir(theirs) if key[0] != "_" and not callable(x := getattr(theirs, key))}
        assert {key: getattr(ours, key) for key in values} == {k: getattr(x, "value", x) for k, x in values.items()}
    state = real.capi.onnxruntime_pybind11_state
    assert [name for name in ort.__all__ if not (hasattr(real, name) or hasattr(state, name))] == ["install"]


@pytest.mark.slow
def test_the_gpu_provider():
    if not hy.gpu.is_available():
        pytest.skip("no GPU adapter")
    session, theirs = both(two_outputs())
    session.set_providers(["WebGpuExecutionProvider", "CPUExecutionProvider"])
    assert spelled(session.run(None, {"x": X})) == spelled(theirs.run(None, {"x": X}))
    assert (session.get_providers(), session._route.program.device) == (["WebGpuExecutionProvider"], "gpu")


def test_install_takes_the_name():
    code = """if True:
        import importlib.util, hybrid
        hybrid.onnxruntime.install()
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        assert importlib.util.find_spec("onnxruntime")
        assert InvalidArgument is onnxruntime.capi._pybind_state.InvalidArgument
        print(onnxruntime.InferenceSession.__module__)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "hybrid.onnxruntime.session\n"
