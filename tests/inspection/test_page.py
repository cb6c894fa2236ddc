"""The report by mouse, and for odd and large models, in Chromium."""

import dataclasses
import re
import time

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.ir.graph.nodes import Origin
from tests.inspection.models import Block, images, net_graph, real_model
from tests.inspection.pages import ALL_TEXT, FLAWS, column, each, written


@pytest.fixture(scope="module")
def report(program, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "net.html"
    hy.inspect.report(program, path, images())
    return path


@pytest.fixture
def page(open_page, report):
    return open_page(report)


def test_clicking_an_operation_shows_its_line_kernel_reason_and_code(page, program):
    assert page.locator(".box.kernel > .outline").count() == len(program.kernels)
    assert "2×8×8×12" in page.locator(".shape").all_text_contents()  # noqa: RUF001
    page.click("#fit")
    page.locator(".box.op.contraction > .face").nth(1).click()
    details = page.locator("#details").inner_text()
    assert "return hy.relu(self.norm(self.conv(x)) + x)" in details and "blocks.0.norm" in details
    assert f"models.py:{Block.forward.__code__.co_firstlineno + 1}" in details
    assert "in kernel 2 conv_add_relu" in details and next(iter(program.kernels[2].reasons.values())) in details
    for tab, language in (("LLVM IR", "llvm"), ("Assembly", "asm")):
        page.get_by_role("tab", name=tab).click()
        assert page.locator("#code").text_content() == program.source(language, 2)
    for tab in ("Roofline", "Memory"):
        page.get_by_role("tab", name=tab).click()
    assert each(page, "tr.chosen, .mark.chosen", "e.dataset.kernel ?? e.dataset.id") == ["2", "kernel=2", "buffer=t2"]
    page.get_by_role("button", name="3 conv_add_relu").click()
    assert page.locator("#details h2").inner_text() == "Kernel 3: conv_add_relu"


def test_groups_collapse_and_open(page):
    everything = page.locator(".box").count()
    head = page.locator(".box.module", has_text="stem")
    head.locator("> .face .toggle").click()
    assert page.locator(".box").count() == everything - 5 and "2 kernels" in head.text_content()
    assert not page.evaluate(FLAWS)
    page.click("#close-all")
    assert page.locator(".box.op").count() == 0 and not page.evaluate(FLAWS)
    page.click("#open-all")
    assert page.locator(".box").count() == everything and not page.evaluate(FLAWS)


def test_search_reveals_what_is_hidden(page):
    page.click("#close-all")
    page.keyboard.press("/")
    page.keyboard.type("GELU head.1")
    assert page.locator("#matches").inner_text() == "1 found" and column(page, "number") == ["5"]
    assert page.locator(".box.kernel.found").count() == 1
    page.keyboard.press("Enter")
    found, pane = page.locator(".box.op.chosen").bounding_box(), page.locator("#graph").bounding_box()
    assert pane["y"] < found["y"] < pane["y"] + pane["height"] and page.locator("#details h2").inner_text() == "gelu"
    page.fill("#search", "no such thing")
    assert page.locator("#matches").inner_text() == "0 found" and column(page, "number") == []


def test_pan_and_zoom(page):
    box = page.locator(".box.input")
    start = box.bounding_box()
    page.mouse.move(start["x"] + 20, start["y"] + 10)
    page.mouse.down()
    page.mouse.move(start["x"] + 60, start["y"] + 110, steps=4)
    page.mouse.up()
    moved = box.bounding_box()
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((40, 100), abs=0.1)
    assert page.locator(".box.chosen").count() == 0  # a drag is no click
    before = page.get_attribute("#canvas", "transform")
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.locator(f"#canvas:not([transform='{before}'])").wait_for()
    assert box.bounding_box()["width"] > 1.2 * start["width"]
    page.keyboard.up("Control")
    page.click("#fit")
    pane, whole = page.locator("#graph").bounding_box(), page.locator("#canvas").bounding_box()
    assert whole["y"] >= pane["y"] and whole["y"] + whole["height"] <= pane["y"] + pane["height"]


def test_the_table_sorts_and_the_charts_lead_to_kernels(page, program):
    seconds = page.evaluate("kernels.map((kernel) => kernel.seconds)")
    assert [seconds[int(number)] for number in column(page, "number")] == sorted(seconds, reverse=True)
    page.get_by_role("button", name="Kernel").click()
    assert column(page, "name") == sorted(step.name for step in program.kernels)
    page.get_by_role("button", name="Kernel").click()
    assert column(page, "name")[0] == "sum_div"
    assert page.locator("#roofline .mark").count() == len(program.kernels)
    page.locator("#roofline").click(position={"x": 5, "y": 30})
    page.keyboard.press("Enter")  # on no mark
    page.locator("#roofline .mark").last.hover()
    pointed = int(re.match(r"Kernel (\d+):", page.inner_text("#roofline-note"))[1])
    assert seconds[pointed] == min(seconds) and each(page, ".roof.own")
    page.locator("#roofline .mark").last.click()
    assert each(page, "tr.chosen", "+e.dataset.kernel") == [pointed]
    page.get_by_role("tab", name="Memory").click()
    assert page.locator("#memory .mark").count() == len(program._executable.plan.lifetimes)
    page.locator("#memory .mark[data-id='buffer=t3']").click()
    assert page.locator("#details h2").inner_text() == "Buffer t3" and each(page, "tr.chosen td.number") == ["3"]


def test_a_model_cannot_quote_a_file_into_the_report(tmp_path):
    (tmp_path / "settings.py").write_text("PRIVATE = 1\n")
    graph = hy.trace(hy.neg, np.ones(2, np.float32))
    node = dataclasses.replace(graph.results[0], origin=Origin(f"{tmp_path / 'settings.py'}:1"))
    graph = dataclasses.replace(graph, results=(node,), nodes=(*graph.parameters, node))
    text = written(hy.compile(graph), tmp_path).read_text()
    assert "settings.py:1" in text and "PRIVATE" not in text


def odd_model():
    rnn, table = nn.LSTM(4, 5), nn.Embedding(9, 4)

    def model(ids, unused):
        states = rnn(table(ids))[0]
        return hy.cat([states * n for n in range(2, 8)], -1).exp(), states.sort(-1)[1], ids, hy.ones(3)

    return hy.trace(model, np.ones((3, 2), np.int64), np.ones(1, np.float32), dynamic=[{1: "batch"}, None])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "inputs"),
    [(odd_model, ()), (net_graph, (images(0),)), (lambda: hy.trace(lambda x: x, np.ones(2, np.float32)), ())],
    ids=["loops and parts", "an empty batch", "no operations"],
)
def test_odd_programs_draw(open_page, tmp_path, make, inputs):
    program = hy.compile(make())
    page = open_page(written(program, tmp_path, *inputs))
    page.click("#open-all")
    assert not page.evaluate(FLAWS) and page.locator(".box.kernel").count() == len(program.kernels)
    assert not re.search("NaN|undefined|null|Infinity", page.evaluate(ALL_TEXT))


@pytest.mark.slow
@pytest.mark.parametrize("workload", ["dinov2.b1", "resnet50.b1", "minilm.b1s128"])
def test_real_models(open_page, workload, tmp_path, tmp_path_factory):
    path, inputs = real_model(workload, tmp_path_factory)
    start = time.process_time()  # of all threads together, which other processes cannot lengthen
    program = hy.compile(hy.onnx.load(path), threads=1)
    report = written(program, tmp_path, **inputs)
    assert time.process_time() - start < 15
    page = open_page(report)
    assert page.locator(".box").count() < 30 and not page.evaluate(FLAWS)
    page.click("#open-all")
    assert page.locator(".box.kernel").count() == len(program.kernels) and not page.evaluate(FLAWS)


@pytest.mark.slow
def test_a_flat_graph_of_5000_nodes_with_long_wires_stays_usable(open_page, tmp_path):
    matrices = np.random.default_rng(0).standard_normal((1000, 20, 20), np.float32) / 20

    def model(x):
        kept, weights = [], iter(matrices)
        for _ in range(500):
            kept.append(x := hy.tanh(x @ hy.tensor(next(weights)) + x) * 2)
        for early in reversed(kept):  # as in a backward pass
            x = hy.relu(x @ hy.tensor(next(weights)) * early) - x
        return hy.erf(x)

    graph = hy.trace(model, np.ones((2, 20), np.float32))
    assert len(graph.nodes) > 5000
    page = open_page(written(hy.compile(graph), tmp_path))
    assert page.locator(".box").count() < 100
    page.fill("#search", "erf")
    page.keyboard.press("Enter")
    assert "erf" in page.locator("#details h2").inner_text() and page.locator(".box").count() < 200
    page.click("#open-all")
    assert page.locator(".box.kernel").count() == 1000 and not page.evaluate(FLAWS)
