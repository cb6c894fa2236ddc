import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import networkx
import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.ir.base.text import printable
from hybrid.ir.graph import graphviz
from tests.inspection.models import HOSTILE, hostile_graph, net_graph

X = np.ones(3, np.float32)


def test_networkx_has_each_operand_as_an_edge():
    exported = hy.trace(lambda x: hy.exp(x * x), X).to_networkx()
    assert list(exported.edges) == [(0, 1, 0), (0, 1, 1), (1, 2, 0)]
    assert dict(exported.nodes(data="op")) == {0: "input", 1: "mul", 2: "exp"}
    assert exported.graph == {"inputs": {"x": 0}, "outputs": {"output": 2}}
    assert networkx.is_directed_acyclic_graph(net_graph().to_networkx())


def test_json_is_strict_and_holds_loops_and_symbolic_sizes():
    rnn = nn.GRU(4, 4)
    x = np.ones((3, 1, 4), np.float32)
    graph = hy.trace(lambda x: rnn(x)[0].clamp(min=-np.inf) + np.nan, x, dynamic=[{0: "steps"}])
    nodes = json.loads(graph.to_json(), parse_constant=pytest.fail)["nodes"]
    assert [node["op"] for node in nodes] == [node.op for node in graph.nodes]
    assert nodes[0]["shape"] == ["steps", 1, 4] and nodes[nodes[-1]["inputs"][1]]["attributes"] == {"value": "nan"}
    (loop,) = (node for node in nodes if node["op"] == "while")
    assert "matmul" in [node["op"] for node in loop["attributes"]["body"]["nodes"]]


def test_graphviz_reads_the_dot_back():
    graph = net_graph()
    parsed = json.loads(*graphviz.render([graph.to_dot()], "json"))
    clusters, nodes = parsed["objects"][: parsed["_subgraph_cnt"]], parsed["objects"][parsed["_subgraph_cnt"] :]
    assert len(nodes) == sum(node.op != "constant" for node in graph.nodes) + 1
    (blocks,) = (cluster for cluster in clusters if cluster["label"] == "blocks")
    assert [clusters[number]["label"] for number in blocks["subgraphs"]] == ["0", "1"]
    assert " [batch, 3, 8, 8]" in [edge["label"] for edge in parsed["edges"]]


def test_a_failure_of_graphviz_is_an_error():
    with pytest.raises(hy.UnsupportedError, match="Graphviz failed"):
        graphviz.render(["digraph {"], "svg")


def test_looking_for_a_gpu_after_drawing_does_not_crash():
    script = "import hybrid as hy; hy.trace(hy.neg, [1.0]).to_svg(); hy.gpu.is_available()"
    assert subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode == 0


def test_names_stay_text_in_svg_and_in_a_notebook():
    graph = hostile_graph()
    drawing = ElementTree.fromstring(graph._repr_svg_())
    tags = {element.tag.rpartition("}")[2] for element in drawing.iter()}
    assert tags <= {"svg", "g", "title", "polygon", "path", "text"}
    assert any(text.startswith(printable(HOSTILE)[:110]) for text in drawing.itertext())
    program = hy.compile(graph)
    for shown in (program, program.profile(np.ones((2, 4), np.float32))):
        table = ElementTree.fromstring(shown._repr_html_())
        assert {element.tag for element in table.iter()} == {"table", "caption", "tr", "th", "td"}
        assert len(table.findall("tr")) == 3 and printable(HOSTILE) in "".join(table.itertext())


def test_a_graph_too_large_to_draw():
    def chain(x):
        for _ in range(2001):
            x = -x
        return x

    graph = hy.trace(chain, X)
    assert graph._repr_svg_() is None
    with pytest.raises(hy.UnsupportedError, match="at most 2,000 nodes"):
        graph.to_svg()


def test_a_missing_extra_is_named(program, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    for call in (program._graph.to_svg, lambda: hy.inspect.report(program, tmp_path / "report.html")):
        with pytest.raises(hy.UnsupportedError, match="`inspect` extra"):
            call()
    assert not list(tmp_path.iterdir()) and program._graph._repr_svg_() is None
