"""ONNX's own node tests: each passes or is refused, but for a few whose expected values are themselves off."""

import re
import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

import hybrid as hy
from hybrid.ir.base.sizes import dim
from hybrid.ir.base.types import TensorType, type_of
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.state import given_inputs, initial_state
from hybrid.ir.graph.verify import verify
from hybrid.onnx.element_types import DTYPES
from hybrid.onnx.importer import import_model
from hybrid.onnx.known import NotKnownError
from hybrid.onnx.model import parse_model
from hybrid.onnx.survey import check_supported

# These miss the tests' own tolerance, and are held to the absolute one here.
NEAR_MISSES = {
    # The expected values hold a float32 FFT's noise, 2e-7, where the exact result, and ours, is 0.
    "test_dft_inverse(_opset19)?": 1e-6,
}
DRAWN = "test_(bernoulli|training_dropout(?!_zero_ratio))"  # their expected values are NumPy's own draws
REFUSED = "dequantizepacked|image_decoder|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


def is_plain(model):
    values = [*model.graph.input, *model.graph.output]
    default_domain = all(node.domain in ("", "ai.onnx") for node in model.graph.node)
    return default_domain and all(value.type.tensor_type.elem_type in DTYPES for value in values)


@pytest.fixture(scope="module")
def node_tests():
    with warnings.catch_warnings(action="ignore"):
        return load_model_tests(kind="node")


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def agree(actual, expected, rtol, atol):
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    if expected.dtype.kind in "biu":
        return np.array_equal(actual, expected)
    rtol = max(rtol, 2**-6) if expected.dtype.name == "bfloat16" else rtol  # as in ONNX's own runner
    return np.allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, equal_nan=True)


def outcome(case, run):
    try:
        results = [run(case.model, list(map(as_array, inputs))) for inputs, _ in case.data_sets]
    except hy.Error:
        return "refused"
    pairs = [
        (actual, as_array(expected))
        for outputs, (_, wanted) in zip(results, case.data_sets, strict=True)
        for actual, expected in zip(outputs, wanted, strict=True)
    ]
    if re.match(DRAWN, case.name):
        return "drawn" if all((a.dtype, a.shape) == (b.dtype, b.shape) for a, b in pairs) else "wrong"
    if all(agree(*pair, case.rtol, case.atol) for pair in pairs):
        return "passed"
    atol = next((atol for pattern, atol in NEAR_MISSES.items() if re.fullmatch(pattern, case.name)), 0)
    return "near miss" if all(agree(*pair, case.rtol, atol) for pair in pairs) else "wrong"


def outcomes(cases, run):
    results = {case.name: outcome(case, run) for case in cases if is_plain(case.model)}
    assert [name for name, result in results.items() if result == "wrong"] == []
    return results


def interpreted(proto, arrays, shape_of=lambda array: array.shape):
    """As the back end does it, but without compiling."""
    model, deciding = parse_model(proto.SerializeToString()), set()
    check_supported(model)
    feed = {each.name: array for each, array in zip(model.inputs, arrays, strict=True)}
    while True:
        inputs = {n: x if n in deciding else TensorType(type_of(x).dtype, shape_of(x)) for n, x in feed.items()}
        try:
            graph = import_model(model, inputs)
            break
        except NotKnownError as error:
            if error.inputs <= deciding:
                raise
            deciding |= error.inputs
    verify(graph)
    results = interpret(graph, [*(feed[port.name] for port in given_inputs(graph)), *initial_state(graph).values()])
    return results[: len(results) - len(graph.states)]


def check_coverage(results):
    refused = [name for name, result in results.items() if result == "refused"]
    assert [name for name in refused if not re.match(f"test_({REFUSED})", name)] == []
    assert Counter(results.values())["passed"] >= 1960


@pytest.mark.slow
def test_interpreted(node_tests):
    check_coverage(outcomes(node_tests, interpreted))


@pytest.mark.slow
def test_compiled_by_the_back_end(node_tests):
    results = outcomes(node_tests, hy.onnx.Backend.run_model)
    print(dict(Counter(results.values())))
    check_coverage(results)


@pytest.mark.slow
def test_with_every_size_dynamic(node_tests):
    def named(array):
        return tuple(size if size == 1 or array.ndim == 1 else dim(f"n{size}") for size in array.shape)

    results = outcomes(node_tests, lambda model, arrays: interpreted(model, arrays, named))
    assert Counter(results.values())["passed"] >= 1600


def same_value(actual, expected, case):
    if isinstance(expected, list):
        return len(actual) == len(expected) and all(map(same_value, actual, expected, [case] * len(actual)))
    if expected is None or actual is None:
        return actual is expected
    if (expected := as_array(expected)).dtype.kind in "OU":
        return actual.tolist() == expected.tolist()
    return agree(actual, expected, case.rtol, case.atol)


@pytest.mark.slow
def test_other_types_and_domains_pass_in_a_session_or_are_refused(node_tests):
    ort, outcomes = hy.onnxruntime, {}
    for case in (case for case in node_tests if not is_plain(case.model)):
        inputs, wanted = case.data_sets[0]
        values = [x if x is None or isinstance(x, list) else as_array(x) for x in inputs]
        try:
            session = ort.InferenceSession(case.model.SerializeToString())
            results = session.run(None, {x.name: value for x, value in zip(session.get_inputs(), values, strict=True)})
            outcomes[case.name] = "passed" if same_value(results, list(wanted), case) else "wrong"
        except ort.NotImplemented:
            outcomes[case.name] = "refused"
    print(counts := Counter(outcomes.values()))
    assert [name for name, each in outcomes.items() if each == "wrong"] == []
    assert counts["passed"] >= 33
