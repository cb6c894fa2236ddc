"""A file that is damaged, newer or made by hand is refused with the cause, or else runs inside its tensors."""

import copy
import json
import random

import numpy as np
import pytest

import hybrid as hy
from hybrid.ir.base.sizes import evaluate
from hybrid.ir.formats import read_graph, write_graph
from hybrid.ir.graph.interpreter import interpret
from hybrid.runtime import hyb_file
from tests.compiler.guarded import assert_close, normal, run_guarded
from tests.fuzzing.mutations import places
from tests.random_graphs import random_function
from tests.shipping.test_saved import compiled


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "good.hyb"
    compiled().save(path)
    return path.read_bytes()


def load(tmp_path, content):
    (tmp_path / "model.hyb").write_bytes(content)
    return hy.Program.load(tmp_path / "model.hyb", trust=True)


def test_a_truncated_file(tmp_path, good):
    for length in (0, 5, 8, 9, 100, len(good) // 2, len(good) - 1):
        with pytest.raises(hy.FormatError, match=r"model\.hyb: it is truncated"):
            load(tmp_path, good[:length])


def test_any_altered_byte(tmp_path, good):
    start = good.index(b'"crc32"')
    for position in (*range(40), *range(start, start + 20), *range(40, len(good), len(good) // 150)):
        altered = bytearray(good)
        altered[position] ^= 1 << position % 8
        with pytest.raises(hy.FormatError):
            load(tmp_path, altered)
    for altered in (good + b"\0", good[:-1] + bytes([good[-1] ^ 1]), good.replace(b"softmax", b"sigmoid")):
        with pytest.raises(hy.FormatError, match="do not match its checksum"):
            load(tmp_path, altered)


def test_newer_and_other_files(tmp_path, good):
    hy.save({"weight": hy.ones(2)}, tmp_path / "weights")
    hy.onnx.save(compiled()._graph, tmp_path / "onnx")
    for content, cause in [
        (good.replace(b'"version":"2"', b'"version":"3"'), "format version '3'.*newer hybrid"),
        ((tmp_path / "weights").read_bytes(), "without a program"),
        ((tmp_path / "onnx").read_bytes(), "hybrid.onnx.load"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ((100_001).to_bytes(8, "little") + b'{"a":' + b"[" * 100_000, "header is damaged"),
    ]:
        with pytest.raises(hy.FormatError, match=cause):
            load(tmp_path, content)
    with pytest.raises(FileNotFoundError):
        hy.Program.load(tmp_path / "absent.hyb")


def handmade(*nodes, shape=("n", 4)):
    """Value 0 is the input x. Each node is an operator, its operands and its attributes."""
    return {
        "operators": {op: 1 for op, _, _ in nodes},
        "inputs": [{"name": "x", "dtype": "float32", "shape": list(shape)}],
        "nodes": [{"op": op, "operands": x, "attributes": a, "source": "", "module": ""} for op, x, a in nodes],
        "outputs": [{"name": "y", "value": len(nodes)}],
        "conditions": [],
    }


def sliced(start):
    return handmade(("slice", [0], {"starts": [start, 0], "steps": [1, 1], "shape": [1, 4]}))


def nested(depth):
    return "n" if depth == 0 else {"//": [nested(depth - 1), "n"]}


MANY = [f"d{number}" for number in range(30)]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        ({**handmade(("exp", [0], {})), "operators": {"exp": 2}}, "version 2 of the operator 'exp'.*newer hybrid"),
        (handmade(("attend", [0, 0], {})), "operator 'attend'"),
        (handmade(("exp", [1], {})), "node 1: expected an integer from 0 to 0"),
        (handmade(("exp", [-1], {})), "expected an integer from 0 to 0"),
        (handmade(("relu", [], {})), "does not take the operands"),
        (handmade(("softmax", [0], {"axis": True})), "expected an integer"),
        (handmade(("softmax", [0], {"axis": 2})), "axis 2 is out of range"),
        (handmade(("softmax", [0], {"axis": 1, "extra": 1})), "expected an object with the keys"),
        (handmade(("gelu", [0], {"approximate": "call void @exit"})), "expected none or tanh"),
        (handmade(("cast", [0], {"dtype": "object"})), "expected bool or"),
        (handmade(("constant", [], {"value": "absent"})), "name of a tensor"),
        (handmade(("constant", [], {"value": "flags"})), "a byte above 1"),
        (handmade(("reshape", [0], {"shape": ["m", 4]})), "a dimension that an input has"),
        (handmade(("reshape", [0], {"shape": [2.0, 4]}), shape=(2, 4)), "expected an integer"),
        (handmade(("reshape", [0], {"shape": [3, 4]}), shape=(2, 4)), "cannot reshape"),
        (handmade(("broadcast", [0], {"shape": [1 << 31, 1 << 31, "n", 4]})), "past the limit"),
        (handmade(("broadcast", [0], {"shape": [{"sum": [[1], [1, x]]} for x in MANY]}), shape=MANY), "1024 terms"),
        (handmade(("window", [0], {"axis": 0, "length": 1, "stride": 1 << 62, "dilation": 1})), "expected an integer"),
        (
            handmade(("overlap_add", [0], {"axis": 0, "extent": 5, "stride": 1, "dilation": 1}), shape=(1, 10**9)),
            "more than 1,000,000 operations",
        ),
        (handmade(shape=(-1,)), "a size must be a count or a name"),
        (handmade(shape=("#turn",)), "reserved"),
        (sliced(-1), "does not fit"),
        (sliced({"min": [{"sum": [[1 << 62, "n"]]}, 1]}), "past the limit"),
        (sliced({"//": ["n", {"sum": [[-1], [-1, "n"]]}]}), "which is negative"),
        (sliced(nested(40)), "nests more than 32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unsound_graph(document, cause):
    with pytest.raises(hy.FormatError, match=cause):
        read_graph(document, {"flags": np.array([2], np.uint8).view(bool)})


def test_checks_that_a_file_leaves_out_are_made_anyway():
    program = hy.compile(read_graph(sliced(3), {}))
    assert program(normal(4, 4)).shape == (1, 4)
    with pytest.raises(hy.ShapeError, match="does not fit"):
        program(normal(3, 4))


def test_a_size_that_would_wrap_around_is_refused_at_the_call():
    program = hy.compile(read_graph(sliced({"min": [{"sum": [[1 << 40, "n", "n", "n"]]}, 1]}), {}))
    np.testing.assert_array_equal(program(normal(2, 4)), normal(2, 4)[1:])
    with pytest.raises(hy.ShapeError, match="past 64 bits"):
        program(normal(255, 4))


@pytest.mark.parametrize(("device", "language"), [("cpu", "llvm"), pytest.param("gpu", "wgsl", marks=pytest.mark.slow)])
def test_no_string_of_a_file_reaches_generated_code(tmp_path, device, language):
    if device == "gpu" and not hy.gpu.is_available():
        pytest.skip("no GPU adapter")
    text = 'MARK"\n; @exit() {'
    document = handmade(("softmax", [0], {"axis": 0}), shape=(text, 4))
    document["nodes"][0].update(source=text, module=text)
    document["inputs"][0]["name"] = document["outputs"][0]["name"] = text
    stored = {"device": "cpu", "precision": "float32", "graph": document}
    hyb_file.write(tmp_path / "model.hyb", hyb_file.Contents(stored, {}))
    program = hy.Program.load(tmp_path / "model.hyb", device=device)
    assert_close(program(**{text: normal(5, 4)}), hy.tensor(normal(5, 4)).softmax(0))
    assert "MARK" not in program.source(language)


def looped(seed):
    hy.manual_seed(seed)
    layer = hy.nn.GRU(3, 4, batch_first=True)
    return lambda x: layer(x)[0], [normal(2, 5, 3)]


def mutated(document, rng):
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 2, 3])):
        everywhere = [(x, key) for x, key in places(document) if key not in ("source", "module", "message")]
        numbers = [(x, key) for x, key in everywhere if type(x[key]) is int]
        if rng.random() < 0.7:
            holder, key = rng.choice(numbers)
            holder[key] = rng.choice([holder[key] + 1, holder[key] - 1, 0, 1, -holder[key], "rows", 2**31 - 1, 2**63])
        else:
            (holder, key), (other, name) = rng.sample(everywhere, 2)
            holder[key] = rng.choice([copy.deepcopy(other[name]), None, [], {}, 1.5, "x"])
    return json.loads(json.dumps(document))


def outcome(run):
    try:
        return None, run()
    except (hy.ShapeError, hy.OutOfRangeError) as error:
        return type(error), []


def assert_same_outcome(graph, inputs):
    """The compiled code and the reference give equal results, or the same kind of error, which is returned."""
    error, results = outcome(lambda: run_guarded(hy.compile(graph), *inputs))
    expected_error, expected = outcome(lambda: interpret(graph, inputs))
    assert error is expected_error
    for ours, theirs in zip(results, expected, strict=True):
        assert_close(ours, theirs, 1e-3)
    return error


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))])
def test_a_mutated_graph_is_refused_or_computes_what_it_says(seed):
    function, arrays = looped(seed) if seed % 10 == 3 else random_function(seed)
    document, tensors = write_graph(hy.trace(function, *arrays, dynamic=[{0: "rows"}]))
    rng, refused = random.Random(seed), 0
    for _ in range(25):
        try:
            graph = read_graph(mutated(document, rng), tensors)
        except hy.FormatError:
            refused += 1
            continue
        dims = {"rows": 3, "x": 3}
        if all(evaluate(node.type.numel, dims) < 1e6 for node in graph.nodes):
            inputs = [normal(*(evaluate(size, dims) for size in port.shape)) for port in graph.inputs]
            assert_same_outcome(graph, inputs)
    assert refused


def test_an_index_out_of_range_fails_on_both_sides():
    document = handmade(("constant", [], {"value": "rows"}), ("take", [0, 1], {"axis": 0}))
    graph = read_graph(document, {"rows": np.array([0, 3])})
    assert [assert_same_outcome(graph, [normal(rows, 4)]) for rows in (3, 4)] == [hy.OutOfRangeError, None]
