"""Named dimensions, shape arithmetic, and the options that fix sizes."""

import numpy as np
import pytest

import hybrid as hy
from tests.onnx_.support import assert_close, compiled, loaded, model_from, onnx_runtime, random_feed

CONSTANTS = {name: np.array([value]) for name, value in {"zero": 0, "one": 1, "two": 2, "four": 4, "back": -1}.items()}
SIZES = "s = Shape(x)\n a = Gather(s, zero)\n b = Gather(s, back)\n"
# Each gives `y` from `x` of shape [a, b]. All but the elements of `x` must be gone from the graph.
ARITHMETIC = {
    "flatten": "n = ReduceProd(s)\n y = Reshape(x, n)",
    "copy and infer": "t = Concat<axis = 0>(zero, one, back)\n y = Reshape(x, t)",
    "expand as old exporters do": """t = Concat<axis = 0>(two, back, b)
        free = Equal(t, back)
        u = Where(free, one, t)
        y = Expand(x, u)""",
    "pad to a multiple": """r = Mod(b, four)
        d = Sub(four, r)
        e = Mod(d, four)
        pads = Concat<axis = 0>(zero, zero, zero, e)
        y = Pad(x, pads)""",
    "divide a negative": "d = Sub(b, four)\n q = Div(d, two)\n e = Add(q, two)\n y = Slice(x, zero, e, one)",
    "halve through floats": """f = Cast<to = 1>(b)
        h = Constant<value_float = 0.5>()
        m = Mul(f, h)
        c = Ceil(m)
        e = Cast<to = 7>(c)
        y = Slice(x, zero, e, one)""",
    "thirds through floats": """f = Cast<to = 1>(b)
        h = Constant<value_float = 3.0>()
        m = Div(f, h)
        c = Floor(m)
        e = Cast<to = 6>(c)
        r = Cast<to = 7>(e)
        t = Concat<axis = 0>(one, r)
        y = Tile(x, t)""",
    "the smaller size": "m = Min(a, b)\n e = Concat<axis = 0>(m, m)\n z = Sub(e, e)\n y = Slice(x, z, e)",
    "the first column broadcasts": "c = Slice(x, zero, one, one)\n y = Sub(x, c)",
    "a computed column broadcasts": "i = Div(b, two)\n j = Add(i, one)\n c = Slice(x, i, j, one)\n y = Sub(x, c)",
    "divide by a size of unknown sign": """m = Neg(b)
        d = Add(m, four)
        n = Mul(a, d)
        q = Div(n, d)
        t = Concat<axis = 0>(q, b)
        y = Reshape(x, t)""",
    "a reversed shape": "e = Constant<value_ints = [-9]>()\n t = Slice(s, back, e, zero, back)\n y = Reshape(x, t)",
}


def on_a_matrix(body):
    return model_from(f"(float[a, b] x) => (y) {{ {SIZES} {body} }}", **CONSTANTS)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_shape_arithmetic_is_resolved_at_import(name, tmp_path):
    model = on_a_matrix(ARITHMETIC[name])
    graph = loaded(model, tmp_path)
    assert all(node.dtype is hy.float32 for node in graph.nodes)
    ours, theirs = compiled(graph), onnx_runtime(model)
    for a, b in [(1, 1), (3, 2), (2, 7), (9, 8)]:
        feed = random_feed(graph.inputs, a=a, b=b)
        assert_close(ours(feed), theirs(feed))


@pytest.mark.parametrize("start", [1, -2])
def test_any_one_column_broadcasts_and_must_exist(start, tmp_path):
    text = "(float[a, b] x) => (y) { c = Slice(x, start, stop, one)\n y = Sub(x, c) }"
    run = compiled(loaded(model_from(text, start=[start], stop=[start + 1], one=[1]), tmp_path))
    x = np.arange(8, dtype="f").reshape(2, 4)
    assert_close(run({"x": x}), [x - x[:, [start]]])
    with pytest.raises(hy.ShapeError, match="outside its axis"):
        run({"x": x[:, :1]})


def test_arange_as_exporters_wrote_it_before_opset_11(tmp_path):
    text = """(float[n] x) => (y) { s = Shape(x)
        ones = ConstantOfShape<value = int64[1] {%d}>(s)
        y = NonZero(ones) }"""
    run = compiled(loaded(model_from(text % 1, opset=9), tmp_path))
    assert_close(run({"x": np.zeros(3, "f")}), [np.array([[0, 1, 2]])])
    assert_close(compiled(loaded(model_from(text % 0, opset=9), tmp_path))({"x": np.ones(3)}), [np.zeros((1, 0), int)])


def test_an_affine_grid_for_a_batch_of_any_size(tmp_path):
    model = model_from("(float[n, 2, 3] theta, float[n, 1, h, w] x) => (y) { s = Shape(x)\n y = AffineGrid(theta, s) }")
    graph = loaded(model, tmp_path)
    ours, theirs = compiled(graph), onnx_runtime(model)
    for n, h, w in [(1, 1, 4), (3, 5, 2)]:
        feed = random_feed(graph.inputs, n=n, h=h, w=w)
        assert_close(ours(feed), theirs(feed))


def test_a_causal_mask_stays_arithmetic_on_positions(tmp_path):
    model = on_a_matrix("""n = Squeeze(b)
        start = Squeeze(zero)
        step = Squeeze(one)
        columns = Range(start, n, step)
        rows = Unsqueeze(columns, one)
        seen = LessOrEqual(columns, rows)
        t = Concat<axis = 0>(b, b)
        ones = ConstantOfShape<value = float[1] {1}>(t)
        upper = Trilu(ones, one)
        y = Where(seen, ones, upper)""")
    assert {node.kind for node in loaded(model, tmp_path).nodes} == {"source", "view", "pointwise"}


def test_positions_stacked_into_index_tuples_are_neither_stored_nor_wrapped(tmp_path):
    model = on_a_matrix("""n = Squeeze(a)
        start = Squeeze(zero)
        step = Squeeze(one)
        r = Range(start, n, step)
        rows = Unsqueeze(r, one)
        pairs = Concat<axis = -1>(rows, rows)
        y = GatherND(x, pairs)""")
    graph, x = loaded(model, tmp_path), np.arange(12, dtype="f").reshape(3, 4)
    assert not {"concat", "where"} & {node.op for node in graph.nodes}
    assert_close(compiled(graph)({"x": x}), [x.diagonal()])


def test_a_size_is_a_value_too(tmp_path):
    model = on_a_matrix("f = Cast<to = 1>(b)\n r = Sqrt(f)\n y = Div(x, r)")
    x = np.ones((2, 9), np.float32)
    assert_close(compiled(loaded(model, tmp_path))({"x": x}), [x / 3])


def test_a_fixed_size_of_a_dynamic_tensor_is_a_constant(tmp_path):
    graph = loaded(on_a_matrix("f = Cast<to = 1>(b)\n r = Sqrt(f)\n y = Div(x, r)"), tmp_path, sizes={"b": 9})
    assert [node.op for node in graph.nodes] == ["input", "constant", "cast", "sqrt", "div"]


def test_rounding_that_no_formula_gives_is_done_at_run_time(tmp_path):
    model = on_a_matrix("""f = Cast<to = 1>(b)
        h = Constant<value_float = 0.7>()
        m = Mul(f, h)
        e = Cast<to = 7>(m)
        y = Slice(x, zero, e, one)""")
    assert compiled(loaded(model, tmp_path))({"x": np.ones((1, 10))})[0].shape == (1, 7)
    assert loaded(model, tmp_path, sizes={"b": 10}).outputs[0].shape[1] == 7  # in float32; exactly, it is 6.99999988


def test_an_axis_that_depends_on_data_is_refused(tmp_path):
    model = model_from("(float[6] x, int64[1] axes) => (y) { [fold] y = Unsqueeze(x, axes) }")
    with pytest.raises(hy.UnsupportedError, match=r"node 'fold' \(Unsqueeze\).*the values in 'axes'; `values`"):
        loaded(model, tmp_path)
    graph = loaded(model, tmp_path, values={"axes": [-1]})
    assert ([port.name for port in graph.inputs], graph.outputs[0].shape) == (["x"], (6, 1))


def test_a_length_past_a_table_is_refused_at_the_call(tmp_path):
    text = "(float[n] x) => (y) { n = Shape(x)\n part = Slice(table, zero, n)\n [positions] y = Add(x, part) }"
    run = compiled(loaded(model_from(text, table=np.ones(4, "f"), zero=[0]), tmp_path))
    assert_close(run({"x": np.ones(3, "f")}), [np.full(3, 2, "f")])
    with pytest.raises(hy.ShapeError, match=r"positions.*n=5"):
        run({"x": np.ones(5, "f")})


def test_an_index_out_of_range_is_an_index_error(tmp_path):
    run = compiled(
        loaded(model_from("(int64[n] i) => (y) { y = Gather(table, i) }", table=np.ones((4, 2), "f")), tmp_path)
    )
    for index in (4, -5, 10**9):
        with pytest.raises(IndexError):
            run({"i": np.array([0, index])})


SUM = "(float[batch, ?, 3] x, float[batch, ?, x_1] z) => (y) { y = Add(x, z) }"


def shapes_of(graph):
    return [list(map(str, port.shape)) for port in graph.inputs]


def test_unnamed_dimensions_get_fresh_names(tmp_path):
    model = model_from(SUM)
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_value = -1
    assert shapes_of(loaded(model, tmp_path)) == [["batch", "x_1_", "3"], ["batch", "z_1", "x_1"]]


def test_options_fix_and_rename_dimensions(tmp_path):
    graph = loaded(model_from(SUM), tmp_path, sizes={"batch": 2}, shapes={"z": (1, "rows", 3)})
    assert shapes_of(graph) == [["2", "x_1", "3"], ["1", "rows", "3"]]


def test_an_input_without_a_shape_needs_one(tmp_path):
    model = model_from("(float[] x) => (y) { y = Neg(x) }")
    with pytest.raises(hy.UnsupportedError, match="'x' has no declared shape; `shapes`"):
        loaded(model, tmp_path)
    assert shapes_of(loaded(model, tmp_path, shapes={"x": ["n", 2]})) == [["n", "2"]]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sizes": {"bacth": 1}}, hy.ArgumentError, "no dimension 'bacth'; its dimensions are .'batch'"),
        ({"sizes": {"batch": -1}}, hy.ArgumentError, "expected a count"),
        ({"sizes": {"batch": 2**60}}, hy.FormatError, "past the limit"),
        ({"values": {"x": [1.0]}}, hy.ShapeError, "expected shape"),
        ({"sizes": [1]}, hy.ArgumentError, "expected a mapping"),
        ({"shapes": {"q": (1,)}}, hy.ArgumentError, "no input 'q'"),
        ({"shapes": {"x": (1, 2.0, 3)}}, hy.ArgumentError, "counts and names"),
        ({"shapes": {"x": (1, 2, 4)}}, hy.ShapeError, r"expected shape \['batch', None, 3\]"),
    ],
)
def test_bad_options(options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        loaded(model_from(SUM), tmp_path, **options)
