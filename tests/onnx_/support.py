"""Small models from text, and running them here and in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

import hybrid as hy
from hybrid.ir.graph.interpreter import interpret
from hybrid.ir.graph.verify import verify

LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def model_from(text, opset=21, **weights):
    """A model from a graph in ONNX's text syntax. Functions in the domain `local` may follow the graph."""
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]> main {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model


def written(model, folder):
    path = folder / "model.onnx"
    path.write_bytes(model.SerializeToString())
    return path


def loaded(model, folder, **options):
    graph = hy.onnx.load(written(model, folder), **options)
    verify(graph)
    return graph


def compiled(graph):
    """A function from a mapping of inputs to the list of outputs."""
    program = hy.compile(graph)
    return lambda feed: list(y) if isinstance(y := program(**feed), tuple) else [y]


def interpreted(graph):
    return lambda feed: interpret(graph, [feed[port.name] for port in graph.inputs])


def onnx_runtime(model):
    """The same kind of function, by ONNX Runtime. Its own rewrites stay off, since they are not under test."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def random_feed(ports, **dims):
    """Normal floats, and integers from 0 to 3."""
    rng, feed = np.random.default_rng(0), {}
    for name, dtype, shape in ports:
        sizes = [size if isinstance(size, int) else dims[str(size)] for size in shape]
        values = rng.standard_normal(sizes) if dtype.is_floating_point else rng.integers(0, 4, sizes)
        feed[name] = np.asarray(values % 2 if dtype is hy.bool else values, dtype.numpy)
    return feed


def assert_close(actual, expected, share=1e-5):
    """Equal types and shapes; floats differ by at most a share of the largest finite one."""
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs)
        else:
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            largest = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=share * largest)


def agree(model, folder, feeds, run=compiled, share=1e-5):
    """The loaded graph, its saved file in ONNX Runtime, and that file loaded again all give the model's results."""
    graph, path = loaded(model, folder), folder / "saved.onnx"
    hy.onnx.save(graph, path)
    onnx.checker.check_model(path, full_check=True)
    theirs, ways = onnx_runtime(model), [run(graph), onnx_runtime(path), interpreted(hy.onnx.load(path))]
    for feed in feeds(graph):
        for way in ways:
            assert_close(way(feed), theirs(feed), share)
    return graph
