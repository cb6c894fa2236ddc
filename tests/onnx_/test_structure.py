"""Functions, control flow, sequences, and the order and origin of nodes."""

import time

import numpy as np
import pytest
from onnx import helper

import hybrid as hy
from tests.onnx_.support import assert_close, compiled, loaded, model_from, onnx_runtime, random_feed, written

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "three": np.int64(3), "true": np.True_, "axes": [0]}
LENGTH = "s = Shape(x)\n n = Gather(s, zero)\n"
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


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


def if_text(condition, then, otherwise):
    return f"""(float[n, 3] x) => (y) {{ {LENGTH} {condition}
        y = If(c) <then_branch = a () => (r) {{ {then} }}, else_branch = b () => (r) {{ {otherwise} }}>
    }}"""


def test_if_on_a_constant_keeps_one_branch(tmp_path):
    graph = check(if_text("c = Less(one, zero)", "r = Exp(x)", "r = Transpose(x)"), tmp_path)
    assert [node.op for node in graph.nodes] == ["input", "permute"]


def test_if_on_a_fixed_size_keeps_one_branch(tmp_path):
    graph = check(if_text("w = Gather(s, one)\n c = Equal(w, three)", "r = Exp(x)", "r = Squeeze(x, axes)"), tmp_path)
    assert [node.op for node in graph.nodes] == ["input", "exp"]


def test_if_on_a_dynamic_size_or_on_data_selects(tmp_path):
    check(if_text("c = Greater(n, one)", "r = Exp(x)", "r = Neg(x)"), tmp_path)
    check(
        if_text("m = ReduceSum<keepdims = 0>(x)\n i = Cast<to = 7>(m)\n c = Less(i, zero)", "r = Exp(x)", "r = Neg(x)"),
        tmp_path,
        range(1, 9),
    )


def test_if_between_shapes_takes_the_usual_branch_and_checks_each_call(tmp_path):
    text = if_text("c = Equal(n, one)", "r = Squeeze(x, axes)", "r = Identity(x)")
    x = np.ones((1, 3), np.float32)
    with pytest.raises(hy.ShapeError, match=r"other branch of an If.*`sizes`.*n=1"):
        compiled(check(text, tmp_path, lengths=(2, 5)))({"x": x})
    assert loaded(model_from(text, **CONSTANTS), tmp_path, sizes={"n": 1}).outputs[0].shape == (3,)


def test_if_on_data_between_shapes_is_refused(tmp_path):
    text = if_text("m = ReduceSum<keepdims = 0>(x)\n c = Cast<to = 9>(m)", "r = Transpose(x)", "r = Identity(x)")
    with pytest.raises(hy.UnsupportedError, match=r"\(If\).*depends on the values in 'x'"):
        loaded(model_from(text, **CONSTANTS), tmp_path)


def test_a_branch_that_is_not_taken_cannot_fail(tmp_path):
    text = """(float[4] x, int64 i) => (y) { c = Less(i, three)
        y = If(c) <then_branch = a () => (r) { r = Gather(x, i) }, else_branch = b () => (r) { r = Gather(x, zero) }>
    }"""
    with pytest.raises(hy.UnsupportedError, match=r"\(If\).*depends on the values in 'i'"):
        loaded(model_from(text, **CONSTANTS), tmp_path)


def test_a_loop_over_a_dynamic_size_with_states_of_mixed_types(tmp_path):
    text = f"""(float[n, 3] x) => (float[3] total, int64 count, float[n, 3] rows) {{ {LENGTH}
        total, count, rows = Loop(n, true, start, zero) <body = step (int64 i, bool go, float[3] t, int64 c)
            => (bool on, float[3] u, int64 d, float[3] row) {{
            on = Identity(go)
            item = Gather(x, i)
            u = Add(t, item)
            d = Add(c, i)
            row = Mul(u, item)
        }}>
    }}"""
    graph = check(text, tmp_path, lengths=(0, 1, 40), start=np.ones(3, np.float32))
    assert sum(node.op == "recur" for node in graph.nodes) == 1


GROWING = """(float[n, 3] x) => (y) {
    y = Loop(trips, true, x) <body = step (int64 i, bool go, float[?, 3] t) => (bool on, float[?, 3] u) {
        on = CONDITION
        u = Concat<axis = 0>(t, x)
    }>
}"""


def test_a_short_loop_unrolls_so_its_state_may_grow(tmp_path):
    check(GROWING.replace("CONDITION", "Identity(go)"), tmp_path, trips=np.int64(3))


def test_loops_that_cannot_be_compiled(tmp_path):
    with pytest.raises(hy.UnsupportedError, match="may end before its trip count"):
        loaded(model_from(GROWING.replace("CONDITION", "Less(i, one)"), trips=np.int64(3), **CONSTANTS), tmp_path)
    with pytest.raises(hy.Error, match="needs a fixed trip count of up to 32"):
        model = model_from(GROWING.replace("CONDITION", "Identity(go)"), trips=np.int64(99), **CONSTANTS)
        loaded(model, tmp_path, sizes={"n": 2})


def test_scan_with_axes_and_directions(tmp_path):
    text = """(float[3, n] x) => (float[3] last, float[3, n] sums) {
        last, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[3] t, float[3] item) => (float[3] u, float[3] v) { u = Add(t, item)\n v = Neg(u) }>
    }"""
    check(text, tmp_path, start=np.ones(3, np.float32))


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
    check(text, tmp_path, lengths=(1, 3, 8), half=np.float32(0.5))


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
