"""Branches, loops, sizes from data, state and narrow weights, in each view."""

import json
import re

import numpy as np
import pytest

import hybrid as hy
from hybrid import inspect
from hybrid.ir.base.encodings import Bits
from hybrid.ir.base.types import TensorType
from hybrid.ir.graph import graphviz
from hybrid.ir.graph.builder import Builder, emit
from hybrid.ir.graph.weights import Stored
from hybrid.ir.passes import lowering
from tests.inspection.models import Steered, steered_input
from tests.inspection.pages import ALL_TEXT, FLAWS

X = steered_input()


@pytest.fixture(scope="module")
def graph():
    return hy.trace(Steered(), X)


@pytest.fixture(scope="module")
def program(graph):
    return hy.compile(graph)


def test_each_printed_name_is_defined_once_and_before_its_use(graph):
    defined = set()
    for line in repr(graph).splitlines():
        names = re.findall(r"%[\d.]*\d", line)
        if line.lstrip().startswith("%"):
            assert names[0] not in defined
            defined.add(names[0])
        assert defined.issuperset(names)
    assert len(defined) == len(list(graph.all_nodes()))
    assert re.search(r"= while\(.*\n    body:\n(.*\n)+ {8}then:\n(.*\n)+ {8}otherwise:\n", repr(graph))
    assert re.search(r"keep %\d+ as %1\n", repr(graph))


def test_a_condition_shows_inside_its_region():
    graph = hy.trace(lambda x: hy.cond(x.sum() > 0, lambda: x[4], x.sum), X[0], dynamic=[{0: "n"}])
    assert re.search(r"then:\n +require .*n - 5", repr(graph)) and "require" in graph.to_dot()
    assert re.search(r"if #test0:\n  require .*n - 5", inspect.plan(hy.compile(graph)))


def test_exports_hold_regions_results_and_state(graph):
    data = json.loads(graph.to_json())
    (loop,) = (node for node in data["nodes"] if node["op"] == "while")
    assert [each["dtype"] for each in loop["results"]] == ["bool", "int64", "float32"]
    assert "if" in [node["op"] for node in loop["attributes"]["body"]["nodes"]]
    assert data["state"] == {"state.total": "next.total"}
    drawn = json.loads(*graphviz.render([graph.to_dot()], "json"))
    clusters, nodes = drawn["objects"][: drawn["_subgraph_cnt"]], drawn["objects"][drawn["_subgraph_cnt"] :]
    assert sorted(each["label"].split()[1] for each in clusters if "%" in each["label"]) == [
        "body", "otherwise", "otherwise", "then", "then",
    ]  # fmt: skip
    assert len(nodes) == sum(node.op != "constant" for node in graph.all_nodes()) + 2


def test_the_summary_uses_what_compiling_recorded(program, monkeypatch):
    monkeypatch.setattr(lowering, "lower", None)
    result = inspect.summary(program)
    assert result.passes[0][1] == len(list(program._graph.all_nodes()))
    assert [text.split()[1] for text in result.control.values()] == ["loop", "branch", "branch", "is"]
    assert result.flops == (1 + 2) * 2 * 6 * 8 * 8 and result.state == {"total": "float32[8]"}
    assert re.search(r"\nnever +Linear +float32\[6, 8\] +2 +72 +1.54 k", inspect.layers(Steered(), X))


def test_the_listings_place_each_kernel(program):
    text = inspect.plan(program)
    assert re.findall(r"= kernel (\d+)", text) == list(map(str, range(len(program.kernels))))
    number = re.search(r"\nfor #i\d+ while #test\d+:\n(?:  .*\n)*?    .* = kernel (\d+) matmul_add_erf", text)[1]
    assert re.match(
        r".*inside `if #test\d+`, inside `for.*\n.*\n  %\d+\.\d+\.\d+ matmul", inspect.kernels(program, int(number))
    )
    assert re.search(r"int64\[#n\d+ \+ 1\] +from data", inspect.memory_plan(program))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.slow)], indirect=True)
def test_profile_values_and_comparison_follow_what_ran(graph, device):
    program = hy.compile(graph, device=device)
    launches = {
        each.kernel.origin.module: each.launches for each in program.profile(X).kernels if "matmul" in each.kernel.name
    }
    assert launches == {"even": 2, "odd": 1, "never": 0}
    result = inspect.compare(program, X)
    assert result.first is None and "never" not in {check.kernel.origin.module for check in result.checks}
    assert all(check.kernel is program.kernels[check.number] for check in result.checks)
    assert [bool(check.against) for check in result.checks if check.buffer.endswith(".total")] == [True]
    found = inspect.values(program, "output", X)["output"]
    assert not program.state["total"].any() and found.size
    np.testing.assert_allclose(found, program(X), rtol=1e-5)


def test_a_planted_fault_inside_a_branch(graph, monkeypatch):
    monkeypatch.setitem(
        lowering.PASSES, "fault", [lambda node: emit("sin", *node.inputs) if node.op == "tanh" else None]
    )
    result = inspect.compare(hy.compile(graph), X)
    assert [check.diverges for check in result.checks if check.kernel.origin.module == "odd" and check.against] == [
        True
    ]


def test_a_loop_whose_value_shrinks_raises_no_false_alarm():
    def shrinking(x):
        return hy.while_loop(lambda x: x.shape[0] > 2, lambda x: (x[1:].cumsum(0).log(),), (x,))[0]

    result = inspect.compare(hy.compile(shrinking, X, dynamic=[{0: "n"}]), abs(X) + 9)
    assert result.first is None and result.checks[-1].against


def test_a_weights_encoding_shows():
    type = TensorType(hy.int8, (128, 64))
    with Builder().active() as builder:
        weight = emit("constant", value=Stored(Bits(4).encode(np.ones(type.shape, np.int8)), Bits(4), type))
        x = builder.parameter("x", TensorType(hy.float32, (2, 128)))
        graph = builder.finish([emit("matmul", x, emit("cast", weight, dtype=hy.float32))])
    assert inspect.summary(graph).encodings == {"int4": 4096}
    assert "as int4" in repr(graph) and "as int4" in graph.to_dot() and '"held_as": "int4"' in graph.to_json()
    assert "constant as int4" in inspect.kernels(hy.compile(graph))


@pytest.mark.slow
def test_the_report_nests_regions(graph, device, open_page, tmp_path):
    inspect.report(hy.compile(graph, device=device), tmp_path / "report.html", X)
    page = open_page(tmp_path / "report.html")
    assert re.search(r"State\s+total.*Control flow.*a loop while", page.locator("#details").inner_text(), re.DOTALL)
    page.click("#open-all")
    assert (page.locator(".box.region").count(), page.locator(".box.region .box.region").count()) == (5, 2)
    assert page.locator(".box.size").count() == 5 and not page.evaluate(FLAWS)
    assert page.locator(".box.input .note, .box.output .note").all_text_contents().count("state") == 2
    assert not re.search("NaN|undefined|null", page.evaluate(ALL_TEXT))
    page.evaluate("chooseAndReveal(kernels.find((kernel) => kernel.module === 'even').box)")
    assert "Ran 2 times, inside: for #i" in page.locator("#details").inner_text()
