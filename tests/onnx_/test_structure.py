"""Functions, sequences, and the order and origin of nodes."""

import time

import numpy as np
import pytest
from onnx import helper

import hybrid as hy
from tests.onnx_.support import LOCAL, assert_close, compiled, loaded, model_from, onnx_runtime, random_feed, written

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "three": np.int64(3), "true": np.True_, "axes": [0]}


def check(text, folder, lengths=(1, 2, 5), **weights):
    model = model_from(text, **CONSTANTS, **weights)
    graph = loaded(model, folder)
    ours, theirs = compiled(graph), onnx_runtime(model)
    for length in lengths:
        feed = random_feed(graph.inputs, n=length)
        assert_close(ours(feed), theirs(feed))
    return graph


def test_local_functions_with_attributes_defaults_and_absent_inputs(tmp_path):
    text = f"""(float[n, 3] x) => (float[n, 3] y) {{
        a = local.outer<slope = 0.5>(x)
        y = local.leaky(a)
    }}
    {LOCAL} outer <slope> (x) => (y) {{ t = Neg(x)\n y = local.leaky<alpha: float = @slope>(t) }}
    {LOCAL} leaky <alpha: float = 0.25> (x, high) => (y) {{
        t = LeakyRelu<alpha: float = @alpha>(x)
        y = Clip(t, , high)
    }}"""
    x = np.array([[-4, 0, 8]], np.float32)
    assert_close(compiled(loaded(model_from(text), tmp_path))({"x": x}), [np.array([[4, 0, -1]], np.float32)])


def test_a_function_has_its_own_opset(tmp_path):
    text = """(float[2, 2, 2] x) => (y) { y = local.old(x) }
    <domain: "local", opset_import: ["": 11]> old (x) => (y) { y = Softmax(x) }"""
    x = np.zeros((2, 2, 2), np.float32)
    assert_close(compiled(loaded(model_from(text), tmp_path))({"x": x}), [x + 0.25])


def test_sequences_inside_a_graph(tmp_path):
    text = """(float[n, 3] x) => (y, count) {
        columns = SplitToSequence<axis = 1, keepdims = 0>(x)
        second = SequenceAt(columns, one)
        fewer = SequenceErase(columns)
        more = SequenceInsert(fewer, second, zero)
        count = SequenceLength(fewer)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(more)
    }"""
    check(text, tmp_path)


@pytest.mark.parametrize("mask", ["Less(x, half)", "Gather<axis = 1>(r, one)"], ids=["elements", "rows"])
def test_assigning_a_number_through_a_mask_keeps_the_shape_fixed(mask, tmp_path):
    text = f"""(float[n, 3] x) => (y) {{
        r = Relu(x)
        mask = {mask}
        places = NonZero(mask)
        at = Transpose<perm = [1, 0]>(places)
        old = GatherND(x, at)
        shape = Shape(old)
        updates = Expand(half, shape)
        y = ScatterND(x, at, updates)
    }}"""
    assert not check(text, tmp_path, lengths=(1, 3, 8), half=np.float32(0.5)).defined


def test_weights_listed_as_inputs_are_weights(tmp_path):
    model = model_from("(float[2] w, float[2] x) => (y) { y = Mul(x, w) }", 8, w=np.array([2, 3], np.float32))
    graph = loaded(model, tmp_path)
    assert [port.name for port in graph.inputs] == ["x"]
    assert_close(compiled(graph)({"x": np.ones(2, "f")}), [np.array([2, 3], "f")])


def test_nodes_may_come_in_any_order(tmp_path):
    model = model_from("(float[1] x) => (y) { y = Add(a, b)\n b = Neg(a)\n a = Abs(x) }")
    assert [node.op for node in loaded(model, tmp_path).nodes] == ["input", "abs", "neg", "add"]


def test_nodes_keep_their_names_and_modules(tmp_path):
    model = model_from("(float[1] x) => (y) { a = Exp(x)\n b = Neg(a)\n c = Abs(b)\n y = Shrink(c) }")
    first, second, _, last = model.graph.node
    first.name, second.name, last.name = "/encoder/layer.0/Exp", "node_neg", "shrink"
    second.metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'head', 'head.act', 'neg']")
    origins = [tuple(node.origin) for node in loaded(model, tmp_path).nodes[1:]]
    assert origins[:3] == [("/encoder/layer.0/Exp", "encoder.layer.0"), ("node_neg", "head.act"), ("c", "")]
    assert set(origins[3:]) == {("shrink", "")}


def chain(length):
    """Layers that each compute a shape, as exported models do."""
    model = model_from("(float[n, 4] v0) => (y) { }", w=np.eye(4, dtype="f"), axis=[0], rest=[-1])
    for n in range(length // 8):
        model.graph.node.extend(
            [
                helper.make_node("MatMul", [f"v{n}", "w"], [f"m{n}"]),
                helper.make_node("Shape", [f"m{n}"], [f"s{n}"]),
                helper.make_node("Gather", [f"s{n}", "axis"], [f"g{n}"]),
                helper.make_node("Concat", [f"g{n}", "rest"], [f"c{n}"], axis=0),
                helper.make_node("Reshape", [f"m{n}", f"c{n}"], [f"r{n}"]),
                helper.make_node("Transpose", [f"r{n}"], [f"t{n}"]),
                helper.make_node("Relu", [f"t{n}"], [f"u{n}"]),
                helper.make_node("Transpose", [f"u{n}"], [f"v{n + 1}"]),
            ]
        )
    model.graph.node.append(helper.make_node("Identity", [f"v{length // 8}"], ["y"]))
    return model


@pytest.mark.slow
def test_ten_thousand_nodes_import_and_compile_in_linear_time(tmp_path, frozen_heap):
    x, seconds = np.array([[1, -2, 3, 4]], np.float32), {}
    for length in (8, 1250, 10_000):  # the first only warms up
        path, start = written(chain(length), tmp_path), time.process_time()
        graph = hy.onnx.load(path)
        imported, program = time.process_time(), hy.compile(graph)
        seconds[length] = np.array([imported - start, time.process_time() - imported])
        assert_close([program(x)], [np.maximum(x, 0)])
    print(seconds)
    assert (seconds[10_000] < 20 * seconds[1250]).all()  # linear is 8 times, and quadratic 64


def test_autocast_does_not_reach_an_imported_graph(tmp_path):
    text = """(float[1, 1, 3, 3] x) => (float[1, 2, 10, 8] y) {
        y = ConvTranspose <strides = [3, 2], output_shape = [10, 8]> (x, w) }"""
    model = model_from(text, w=np.ones((1, 2, 3, 3), np.float32))
    with hy.autocast("cpu"):
        inside = loaded(model, tmp_path)
    assert repr(inside) == repr(loaded(model, tmp_path))
