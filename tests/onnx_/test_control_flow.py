"""Branches, loops and sizes from data: loaded, and saved again, against ONNX Runtime."""

import itertools

import numpy as np
import pytest

import hybrid as hy
from tests.onnx_.support import (
    agree,
    assert_close,
    compiled,
    interpreted,
    loaded,
    model_from,
    onnx_runtime,
    random_feed,
)

CONSTANTS = {"zero": np.int64(0), "one": np.int64(1), "three": np.int64(3), "true": np.True_, "axes": [0], "last": [-1]}
LENGTH = "s = Shape(x)\n n = Gather(s, zero)\n"
NEGATIVE = "m = ReduceSum<keepdims = 0>(x)\n f = CastLike(zero, m)\n c = Less(m, f)"


def check(text, folder, lengths=(1, 2, 5), given=({},), run=compiled, **weights):
    def feeds(graph):
        for length, values in itertools.product(lengths, given):
            yield random_feed(graph.inputs, n=length) | {name: np.array(value) for name, value in values.items()}

    return agree(model_from(text, **CONSTANTS, **weights), folder, feeds, run)


def ops(graph):
    return [node.op for node in graph.nodes]


def if_text(condition, then, otherwise, after="y = Identity(v)"):
    return f"""(float[n, 3] x) => (y) {{ {LENGTH} {condition}
        v = If(c) <then_branch = a () => (r) {{ {then} }}, else_branch = b () => (r) {{ {otherwise} }}>
        {after}
    }}"""


def test_if_on_a_constant_or_a_fixed_size_keeps_one_branch(tmp_path):
    text = if_text("c = Less(one, zero)", "r = Exp(x)", "r = Transpose(x)")
    assert ops(check(text, tmp_path)) == ["input", "permute"]
    text = if_text("w = Gather(s, one)\n c = Equal(w, three)", "r = Exp(x)", "r = Squeeze(x, axes)")
    assert ops(check(text, tmp_path)) == ["input", "exp"]


@pytest.mark.parametrize("condition", ["c = Greater(n, three)", NEGATIVE], ids=["size", "data"])
def test_branches_may_differ_in_size(condition, tmp_path):
    text = if_text(condition, "r = Transpose(x)", "r = Concat<axis = 0>(x, x)", "y = Softmax(v)")
    assert "if" in ops(check(text, tmp_path, range(1, 9)))


def test_a_shape_that_an_if_picks_stays_known(tmp_path):
    text = if_text(
        "c = Greater(n, three)", "r = Identity(s)", "r = Constant<value_ints = [1, 3]>()", "y = Expand(one, v)"
    )
    assert not check(text, tmp_path).defined


def test_if_between_ranks_takes_the_usual_branch_and_checks_each_call(tmp_path):
    text = if_text("c = Equal(n, one)", "r = Squeeze(x, axes)", "r = Identity(x)")
    with pytest.raises(hy.ShapeError, match=r"other branch of an If.*ranks.*n=1"):
        compiled(check(text, tmp_path, lengths=(2, 5)))({"x": np.ones((1, 3), np.float32)})
    assert loaded(model_from(text, **CONSTANTS), tmp_path, sizes={"n": 1}).outputs[0].shape == (3,)
    with pytest.raises(hy.UnsupportedError, match=r"\(If\).*different ranks depends on the values in 'x'"):
        loaded(model_from(if_text(NEGATIVE, "r = ReduceSum<keepdims = 0>(x)", "r = Neg(x)"), **CONSTANTS), tmp_path)


def test_if_between_ranks_takes_the_branch_that_the_rest_can_use(tmp_path):
    after = "y = Transpose<perm = [0]>(v)"
    text = if_text("c = Equal(n, one)", "r = Squeeze(x, axes)", "r = Identity(x)", after)
    program = hy.compile(loaded(model_from(text, **CONSTANTS), tmp_path))
    assert program([[1.0, 2.0, 3.0]]).tolist() == [1, 2, 3]
    with pytest.raises(hy.ShapeError, match="other branch of an If"):
        program(np.ones((2, 3), np.float32))


def test_a_branch_fails_only_where_it_is_taken(tmp_path):
    text = """(float[3] x, int64 i) => (y) { c = Less(i, three)
        y = If(c) <then_branch = a () => (r) { r = Gather(x, i) }, else_branch = b () => (r) { r = Gather(x, zero) }>
    }"""
    check(text, tmp_path, [0], [{"i": 2}, {"i": 70}])
    never = compiled(loaded(model_from(text.replace("x, zero", "x, three"), **CONSTANTS), tmp_path))
    assert never({"x": np.arange(3.0), "i": 2}) == [2]
    with pytest.raises(hy.ShapeError, match=r"other branch of an If.*index 3 is out of range"):
        never({"x": np.arange(3.0), "i": 3})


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
    assert ops(graph).count("while") == 1 and not graph.defined


@pytest.mark.parametrize(
    ("trips", "condition", "unrolled"),
    [
        ("three", "Identity(go)", True),
        ("three", "Less(i, one)", True),
        ("three", "Less(i, k)", False),
        ("k", "Identity(go)", False),
        ("endless", "Less(i, k)", False),
        ('""', "Less(i, k)", False),
    ],
)
def test_a_state_may_grow_and_a_loop_may_end_early(trips, condition, unrolled, tmp_path):
    text = f"""(float[n, 3] x, int64 k) => (y, turns) {{
        y, turns = Loop({trips}, true, x) <body = step (int64 i, bool go, float[?, 3] t)
            => (bool on, float[?, 3] u, int64 j) {{ on = {condition}\n u = Concat<axis = 0>(t, x)\n j = Neg(i) }}>
    }}"""
    graph = check(text, tmp_path, [2], [{"k": k} for k in (0, 1, 40)], endless=np.int64(2**63 - 1))
    assert ("while" not in ops(graph)) == unrolled


def test_a_loop_that_nothing_ends_is_refused(tmp_path):
    text = """(float[1] x) => (y) {
        y = Loop("", true, x) <body = step (int64 i, bool go, t) => (on, u) { on = Identity(go)\n u = Neg(t) }> }"""
    with pytest.raises(hy.FormatError, match="nothing ends this loop"):
        loaded(model_from(text, **CONSTANTS), tmp_path)


APPENDING = f"""(float[n, 3] x) => (joined, stacked, count, final) {{ {LENGTH}
    items = SplitToSequence<keepdims = 0>(x)
    first = SequenceAt(items, zero)
    start = SequenceConstruct(first)
    all = Loop(n, true, start) <body = step (int64 i, bool go, seq(float[3]) old) => (bool on, seq(float[3]) new) {{
        on = Identity(go)
        item = SequenceAt(items, i)
        negated = Neg(item)
        longer = SequenceInsert(old, item)
        new = SequenceInsert(longer, negated)
    }}>
    joined = ConcatFromSequence<axis = 0>(all)
    stacked = ConcatFromSequence<axis = -1, new_axis = 1>(all)
    count = SequenceLength(all)
    back = Neg(one)
    final = SequenceAt(all, back)
}}"""


def test_a_long_loop_may_append_to_a_sequence_but_not_read_it(tmp_path):
    check(APPENDING, tmp_path)
    with pytest.raises(hy.UnsupportedError, match="can only append"):
        loaded(model_from(APPENDING.replace("At(items, i)", "At(old, i)"), **CONSTANTS), tmp_path)


UNEVEN = f"""(float[n, 3] x) => (y, count) {{ {LENGTH}
    first = Gather(x, zero)
    start = SequenceConstruct(first)
    all = Loop(n, true, start) <body = step (int64 i, bool go, seq(float[?]) old) => (bool on, seq(float[?]) new) {{
        on = Identity(go)
        item = Gather(x, i)
        positive = Greater(item, least)
        kept = Compress(item, positive)
        new = SequenceInsert(old, kept)
    }}>
    y = ConcatFromSequence<axis = 0>(all)
    count = SequenceLength(all)
}}"""


def test_tensors_of_different_sizes_can_be_appended_and_joined_but_not_stacked(tmp_path):
    check(UNEVEN, tmp_path, least=np.float32(0))
    stacking = UNEVEN.replace("<axis = 0>(all)", "<axis = 1, new_axis = 1>(all)")
    graph = check(stacking, tmp_path, run=interpreted, least=np.float32(-9))
    with pytest.raises(hy.OutOfRangeError):
        interpreted(graph)({"x": np.float32([[1, 1, 1], [-10, -10, -10]])})


def test_each_turn_checks_that_its_outputs_keep_their_sizes(tmp_path):
    text = """(float[n, 3] x, int64 k) => (y) {
        y = Loop(k, true) <body = step (int64 i, bool go) => (bool on, float[3, 3] window) {
            on = Identity(go)\n first = Add(i, axes)\n end = Add(first, three)\n window = Slice(x, first, end) }> }"""
    graph = check(text, tmp_path, (6, 9), [{"k": 4}])
    with pytest.raises(hy.ShapeError, match="output of a loop's turn"):
        interpreted(graph)({"x": np.ones((5, 3), "f"), "k": np.array(4)})


def test_scan_with_axes_and_directions(tmp_path):
    text = """(float[3, n] x) => (float[3] final, float[3, n] sums) {
        final, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
            scan_output_axes = [-1], scan_output_directions = [1],
            body = step (float[3] t, float[3] item) => (float[3] u, float[3] v) { u = Add(t, item)\n v = Neg(u) }>
    }"""
    check(text, tmp_path, start=np.ones(3, np.float32))


def test_half_precision_stays_unrounded_inside_a_region(tmp_path):
    text = """(float16[2] x, bool c) => (y) {
        y = If(c) <then_branch = a () => (r) { q = Mul(x, x)\n r = Sqrt(q) }, else_branch = b () => (r) { r = Neg(x) }>
    }"""
    check(text, tmp_path, [0], [{"x": np.float16([1000, 3]), "c": c} for c in (True, False)])


BOUNDS = [-(2**63), -7, -5, -2, -1, 0, 1, 4, 5, 2**63 - 1]
# A body that gives `y` from `x` of [n, 4] and the integers `k` of the given length, and values for those.
FROM_DATA = {
    "reshape": ("y = Reshape(x, k)", [[2, -1], [-1, 2], [0, 4], [0, -1], [1, -1]]),
    "reshape in part": ("t = Concat<axis = 0>(last, k)\n y = Reshape(x, t)", [[2], [4], [0]]),
    "expand": ("u = Unsqueeze(x, last)\n y = Expand(u, k)", [[1, 3], [4, 0], [4, 1]]),
    "tile": ("y = Tile(x, k)", [[2, 1], [0, 3]]),
    "fill": ("y = ConstantOfShape(k)", [[2, 3], [0, 1]]),
    "split": ("y, z = Split<axis = 1>(x, k)", [[1, 3], [4, 0]]),
    "top k": ("y, z = TopK(x, k)", [[1], [4]]),
    "range": ("a, b, c = Split<num_outputs = 3>(k)\n y = Range(a, b, c)", [[0, 7, 2], [5, -3, -3], [4, 1, 1]]),
    "one hot": ("i = Cast<to = 7>(x)\n v = Constant<value_floats = [0., 1.]>()\n y = OneHot(i, k, v)", [[3], [1]]),
    "resize": ('y = Resize<mode = "linear">(x, , , k)', [[7, 3], [2, 8]]),
    "slice to the end": (f"e = Constant<value_ints = [{BOUNDS[-1]}]>()\n y = Slice(x, k, e)", [[-9], [-1], [1], [7]]),
    "slice back to the start": (
        f"e = Constant<value_ints = [{-BOUNDS[-1]}]>()\n y = Slice(x, k, e, axes, last)",
        [[-9], [-1], [1], [7]],
    ),
    "one column": ("p = Neg(last)\n e = Add(k, p)\n c = Slice(x, k, e, last)\n y = Sub(x, c)", [[0], [3], [-2]]),
    **{
        f"slice by {step}": (
            f"a, b = Split<num_outputs = 2>(k)\n c = Constant<value_ints = [{step}]>()\n y = Slice(x, a, b, axes, c)",
            # Going backwards, ONNX Runtime takes the largest integer for the other end.
            list(itertools.product(BOUNDS, BOUNDS if step > 0 else BOUNDS[:-1])),
        )
        for step in (1, 3, -2)
    },
    **{
        f"{mode} pad": (f'y = Pad<mode = "{mode}">(x, k)', [[1, 2, 0, 1], [0, -1, 1, 2], [0, 0, 0, 0]])
        for mode in ("constant", "reflect", "edge")
    },
    "nonzero": ("r = Relu(x)\n y = NonZero(r)", [[0]]),
    "compress": ("c = Cast<to = 9>(k)\n y = Compress<axis = 1>(x, c)", [[0, 1, 1], [0, 0, 0]]),
    **{
        f"unique {options}": (
            f"r = Sign(x)\n u, a, b, c = Unique<{options}>(r)"
            "\n v = Cast<to = 7>(u)\n w = Reshape(v, last)\n y = Concat<axis = 0>(w, a, b, c)",
            [[0]],
        )
        for options in ("sorted = 0", "axis = 0", "axis = 1, sorted = 0")
    },
}


@pytest.mark.parametrize("run", [interpreted, pytest.param(compiled, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FROM_DATA)
def test_shapes_from_data(name, run, tmp_path):
    body, values = FROM_DATA[name]
    text = f"(float[n, 4] x, int64[{len(values[0])}] k) => (y) {{ {body} }}"
    assert check(text, tmp_path, (2, 5), [{"k": k} for k in values], run).defined


@pytest.mark.parametrize(("opset", "mode"), [(9, "nearest"), (10, "nearest"), (10, "linear"), (19, "cubic")])
@pytest.mark.parametrize(
    "scales",
    [
        "s = Identity(given)",
        "s = Identity(thirds)",
        "n = Shape(x)\n f = Cast<to = 1>(n)\n s = Div(target, f)",
        "n = Shape(x)\n t = Gather(n, tail)\n f = Cast<to = 1>(t)\n p = Gather(target, tail)\n q = Div(p, f)\n"
        "s = Concat<axis = 0>(ones, q)",
    ],
)
def test_scales_that_the_program_computes(opset, mode, scales, tmp_path):
    node = {9: "Upsample<{}>(x, s)", 10: "Resize<{}>(x, s)", 19: "Resize<{}>(x, , s)"}[opset].format(f'mode = "{mode}"')
    low = 1 + (opset == 9)  # Upsample cannot shrink
    floats = {"thirds": [1, 1, low / 1.5, 4 / 3], "target": [1, 2, 9 * low, 13], "ones": [1, 1]}
    weights = {name: np.float32(values) for name, values in floats.items()}
    text = f"(float[1, 2, n, 5] x, float[4] given) => (y) {{ {scales}\n y = {node} }}"
    model = model_from(text, opset, tail=[2, 3], **weights)
    graph = loaded(model, tmp_path)
    assert "given" in scales or graph.outputs[0].shape[:2] == (1, 2)
    ours, theirs = compiled(graph), onnx_runtime(model)
    for n in (3, 7, 14):
        feed = random_feed(graph.inputs, n=n) | {"given": np.float32([1, 1, 0.7 * low, 1.9])}
        feed["x"][0, 0] = np.nan
        assert_close(ours(feed), theirs(feed))


def test_what_is_known_of_a_shape_from_data_stays_known(tmp_path):
    text = """(float[n, 4] x, int64[1] k) => (y) { s = Shape<end = 1>(x)\n p = Neg(last)
        t = Concat<axis = 0>(s, last, k)\n free = Equal(t, last)\n u = Where(free, p, t)\n y = Expand(one, u) }"""
    assert list(map(str, check(text, tmp_path, given=[{"k": [3]}]).outputs[0].shape[:2])) == ["n", "1"]


@pytest.mark.parametrize(
    ("name", "k", "error"),
    [
        ("reshape", [3, -1], hy.ShapeError),
        ("expand", [3, 1], hy.ShapeError),
        ("fill", [-1, 2], hy.OutOfRangeError),
        ("top k", [5], hy.ShapeError),
        ("range", [0, 4, 0], hy.OutOfRangeError),
        ("one column", [-1], hy.OutOfRangeError),
    ],
)
def test_a_bad_size_among_the_data_is_an_error_here_and_in_the_saved_file(name, k, error, tmp_path):
    text = f"(float[n, 4] x, int64[{len(k)}] k) => (y) {{ {FROM_DATA[name][0]} }}"
    graph, feed = loaded(model_from(text, **CONSTANTS), tmp_path), {"x": np.ones((2, 4), "f"), "k": np.array(k)}
    with pytest.raises(error):
        compiled(graph)(feed)
    hy.onnx.save(graph, tmp_path / "saved.onnx")
    saved = onnx_runtime(tmp_path / "saved.onnx")
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        saved(feed)


@pytest.mark.parametrize("run", [interpreted, pytest.param(compiled, marks=pytest.mark.slow)])
@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(centred, run, tmp_path):
    text = f"""(float[2, n, 4] boxes, float[2, 3, n] scores, int64 most, float least) => (y) {{
        sizes = Abs(boxes)\n rough = Round(scores)
        y = NonMaxSuppression<center_point_box = {centred}>(sizes, rough, most, overlap, least) }}"""
    given = [{"most": most, "least": np.float32(least)} for most, least in [(0, 0), (3, -9), (2**40, 0), (5, 9)]]
    check(text, tmp_path, (0, 1, 50), given, run, overlap=np.float32(0.2))
