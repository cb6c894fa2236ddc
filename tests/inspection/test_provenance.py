import gc
import weakref
from dataclasses import replace

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.codegen.wgsl.passes.projections import merge_projections
from hybrid.ir.graph.interpreter import interpret, run_operation
from hybrid.ir.passes.lowering import lower
from hybrid.ir.plan.fusion import fuse
from tests.inspection.models import net_graph, real_model, spelled_attention
from tests.random_graphs import random_function


def steps_of(function, *shapes):
    return fuse(lower(hy.trace(function, *(np.ones(shape, np.float32) for shape in shapes)))).steps


def unnamed_work(graph):
    named = {source for step in fuse(lower(graph)).steps for source in step.sources}
    return [node for node in graph.nodes if node.inputs and node.kind != "view" and node not in named]


def test_a_folded_batch_norm_is_named_by_its_own_convolution_alone():
    graph = net_graph()
    steps = fuse(lower(graph)).steps
    for block in ("blocks.0", "blocks.1"):
        work = {n for n in graph.nodes if n.origin.module.startswith(block) and n.inputs and n.kind != "view"}
        (step,) = (step for step in steps if work & set(step.sources))
        assert step.name == "conv_add_relu"
        assert {source for source in step.sources if source.kind != "view"} == work
        assert {source.origin.module for source in work} == {block, f"{block}.conv", f"{block}.norm"}
    assert not unnamed_work(graph)


def test_recognised_attention_names_each_line_that_spelled_it():
    (step,) = steps_of(spelled_attention, *[(2, 8, 16)] * 3)
    first = spelled_attention.__code__.co_firstlineno
    lines = [(s.op, int(s.origin.source.rpartition(":")[2]) - first) for s in step.sources if s.kind != "view"]
    assert step.name == "attention"
    assert lines == [("matmul", 1), ("div", 1), ("softmax", 2), ("matmul", 3)]


def test_kernels_are_named_after_composites():
    names = [step.name for step in fuse(lower(net_graph())).steps]
    assert names[-3:] == ["matmul_add_gelu", "matmul_add", "softmax"]


def test_operations_that_were_dropped_or_merged_are_still_named():
    def twice(x):
        return hy.exp(x * 1) + hy.exp(x)

    assert not unnamed_work(hy.trace(lambda x: twice(hy.sin(x)), np.ones(3, np.float32)))


def test_the_kernels_that_write_parts_in_place_name_the_concatenation():
    steps = steps_of(lambda x, w: hy.cat([x @ w, w @ x]), (8, 8), (8, 8))
    assert [[source.op for source in step.sources] for step in steps] == [["matmul", "concat"]] * 2


def test_merged_projections_are_named_by_the_kernel_that_computes_them():
    layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def model(x):
        return spelled_attention(*(layer(x).reshape(4, 2, 16) for layer in layers))

    merged, attention = fuse(merge_projections(lower(hy.trace(model, np.ones((4, 32), np.float32))))).steps
    assert [source.op for source in merged.sources].count("matmul") == 3
    assert [source.op for source in attention.sources].count("matmul") == 2


def test_a_long_chain_of_folds_keeps_one_entry_for_each_operation():
    def chain(x):
        weight = hy.tensor([1.5, 2.5])
        for _ in range(3000):
            weight = hy.sin(weight) + 1
        return x * weight

    graph = hy.trace(chain, np.ones(2, np.float32))
    assert sum(len(node.sources) for node in lower(graph).nodes) <= len(graph.nodes)
    assert not unnamed_work(graph)


def test_lineage_keeps_no_weights_of_the_passes_between():
    weights = []

    def watch(name, graph):
        convolutions = [node for node in graph.nodes if node.op == "conv"]
        weights.append(weakref.ref(convolutions[-1].inputs[1].attrs["value"]))

    lowered = lower(net_graph(), watch)
    gc.collect()
    assert weights[0]() is None and lowered.nodes


@pytest.mark.parametrize(
    ("function", "shapes", "reason"),
    [
        (lambda x, w: hy.relu(x @ w) @ w, [(8, 8)] * 2, "its reader (matmul) needs all of it first"),
        (lambda x, w: hy.softmax(x @ w, 1), [(8, 8)] * 2, "(softmax) reduces over many elements, but the matmul"),
        (lambda x, w: x @ w + w @ x, [(8, 8)] * 2, "its reader joined the matmul that gives its other operand"),
        (lambda x, w: (y := x @ w) + y.T, [(8, 8)] * 2, "(add) visits its elements in another order"),
        (lambda x, y: hy.exp(x) * y, [(8,), (4, 8)], "(mul) has another number of elements"),
        (lambda x: (x - x.sum(1, keepdim=True)).sum(0), [(8, 8)], "(sum) reduces over other elements"),
    ],
)
def test_the_reason_names_the_reader_and_the_obstacle(function, shapes, reason):
    first, *_, last = steps_of(function, *shapes)
    assert reason in next(iter(first.reasons.values()))
    assert list(last.reasons.values()) == ["it is an output"]


@pytest.mark.parametrize("seeds", [range(60), pytest.param(range(60, 1000), marks=pytest.mark.slow)])
def test_lineage_is_true_of_random_graphs(seeds):
    def all_values(graph, arrays):
        return dict(zip(graph.nodes, interpret(replace(graph, results=graph.nodes), arrays), strict=True))

    claims = 0
    for seed in seeds:
        function, arrays = random_function(seed)
        graph = hy.trace(function, *arrays)
        if any(node.op == "argsort" for node in graph.nodes):  # rounding can reorder near ties
            continue
        traced = all_values(graph, arrays)
        for node, value in all_values(lower(graph), arrays).items():
            if node.lineage and node.lineage.equals:
                for view in node.lineage.after:
                    value = run_operation(view.op, [value], view.attrs)
                np.testing.assert_allclose(value, traced[node.lineage.equals], 1e-3, 1e-3, strict=True, err_msg=seed)
                claims += 1
    assert claims > 3 * len(seeds)


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["resnet50.b1", "minilm.b1s16", "dinov2.b1"])
def test_no_operation_of_a_real_model_goes_unnamed(workload, tmp_path_factory):
    assert not unnamed_work(hy.onnx.load(real_model(workload, tmp_path_factory)[0]))
