"""The report by keyboard alone, its search and its URLs, in Chromium and in Firefox."""

import re
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from tests.inspection.models import HOSTILE, hostile_graph, net_graph
from tests.inspection.pages import FLAWS, area, column, each, lies_in, one, press, title, touch, written

pytestmark = pytest.mark.slow
FOCUSED = "document.activeElement"

# Whether what has the focus is ringed, and lies in the window and in its card.
FOCUS_SHOWS = """() => {
  const element = document.activeElement;
  const ring = element.matches(".box") ? element.querySelector(":scope > .ring")
    : element.matches(".mark") ? element.closest("svg").querySelector(".marker.focused") : null;
  const ringed = ring ? getComputedStyle(ring).stroke !== "none" : getComputedStyle(element).outlineStyle === "solid";
  const { left, top } = (ring ?? element).getBoundingClientRect();
  const around = (element.closest("svg, .card") ?? document.body).getBoundingClientRect();
  return ringed && around.left <= left && left < around.right && around.top <= top && top < around.bottom;
}"""


@pytest.fixture(params=["chromium", "firefox"])
def visit(request):
    return request.getfixturevalue({"chromium": "open_page", "firefox": "open_in_firefox"}[request.param])


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """Twelve layers of two kernels each, so that layer 1 has 10 and 11 beside it."""

    def layer():
        return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))

    model, encoder = nn.Sequential(), nn.Sequential()
    model.add_module("encoder", encoder)
    encoder.add_module("layer", nn.Sequential(*(layer() for _ in range(12))))
    x = np.ones((4, 32), np.float32)
    return written(hy.compile(model, x), tmp_path_factory.mktemp("deep"), x)


def tab_to(page, selector, key="Tab"):
    for _ in range(40):
        press(page, key)
        assert page.evaluate(FOCUS_SHOWS), page.evaluate(f"{FOCUSED}.outerHTML")[:200]
        if page.evaluate(f"{FOCUSED}.matches({selector!r})"):
            return
    pytest.fail(f"Tab never reaches {selector}")


def focused(page):
    assert page.evaluate(FOCUS_SHOWS)
    return page.evaluate(f"{FOCUSED}.getAttribute('aria-label') ?? {FOCUSED}.innerText")


def search(page, text):
    press(page, "/")
    page.keyboard.insert_text(text)
    return one(page, "#matches")


def test_the_graph(visit, deep):
    page = visit(deep)
    tab_to(page, "#close-all")
    press(page, "Enter")
    tab_to(page, ".box")
    press(page, "ArrowDown")
    assert (focused(page), page.evaluate(f"{FOCUSED}.ariaExpanded")) == ("encoder", "false")
    press(page, "ArrowRight", "ArrowRight", "ArrowDown")
    assert focused(page) == "encoder.layer.1"
    press(page, "ArrowRight", "ArrowRight", "Enter")
    assert title(page) == "Kernel 2: matmul_add_tanh" and focused(page).startswith(title(page))
    press(page, "ArrowRight", "ArrowRight", " ")
    assert title(page) == focused(page) == "matmul" and not page.evaluate(FLAWS)
    press(page, "ArrowLeft", "ArrowLeft", "ArrowLeft", "ArrowLeft")
    assert focused(page) == "encoder.layer.1" and not each(page, ".box.kernel")
    press(page, "End")
    assert focused(page) == "output"  # which lay far below the window

    start = area(page, ".box.output > .outline")
    press(page, "Shift+ArrowDown", "Shift+ArrowDown", "Shift+ArrowLeft")
    moved = area(page, ".box.output > .outline")
    assert (moved["x"] - start["x"], moved["y"] - start["y"]) == pytest.approx((60, -120), abs=0.1)
    press(page, "+", "+", "-")
    assert area(page, ".box.output > .outline")["width"] == pytest.approx(1.25 * start["width"], rel=0.02)
    press(page, "0")
    assert lies_in(area(page, "#canvas"), area(page, "#graph"))


def test_the_table_the_details_and_the_code(visit, deep):
    page = visit(deep)
    tab_to(page, "th.number button")
    press(page, "Enter")
    tab_to(page, "tbody tr")
    press(page, "End", "ArrowUp", "Enter")
    assert title(page) == "Kernel 22: matmul_add_tanh" and focused(page).startswith("22")
    assert lies_in(area(page, ".box.chosen > .outline"), area(page, "#graph"))
    tab_to(page, "#details .link")
    press(page, "Enter")
    assert title(page) == "Buffer t22"
    tab_to(page, '#details [data-id="kernel=23"]')
    press(page, "Enter")
    tab_to(page, "[role=tab]")
    press(page, "End", "Enter", "Tab")
    assert focused(page) == "Code" and ".globl" in one(page, "#code")
    press(page, "Control+a")
    assert page.evaluate("getSelection().getRangeAt(0).toString()") == one(page, "#code")
    tab_to(page, "tbody tr", "Shift+Tab")
    assert focused(page).startswith("23")  # the way back in is at the chosen row


def test_the_charts(visit, deep):
    page = visit(deep)
    tab_to(page, "#roofline .mark")
    marks = each(page, "#roofline .mark", "e.ariaLabel")
    for key, position in (("ArrowRight", 1), ("End", 23), ("ArrowLeft", 22)):
        press(page, key)
        assert focused(page) == marks[position]
    assert one(page, "#roofline-note") == focused(page) and each(page, ".roof.own")
    press(page, "Enter")
    assert focused(page).startswith(f"{title(page)} is bound by")
    press(page, "Shift+Tab", "ArrowRight", "Enter")
    tab_to(page, "#memory .mark")
    press(page, "Home", "ArrowRight", "Enter")
    assert title(page) == "Buffer t1" and focused(page).startswith("Buffer t1, float32")
    tab_to(page, "#live .link")
    press(page, "Enter")
    assert title(page) == "Buffer t0" and focused(page) == "t0"


def test_the_help_opens_and_closes(open_page, deep):
    page = open_page(deep, "kernel=3")
    tab_to(page, "[popovertarget]")
    press(page, "Enter")
    assert area(page, "#help")["height"] > 100
    page.wait_for_selector("#help:focus")
    press(page, "Escape")
    assert (area(page, "#help")["height"], focused(page), title(page)) == (0, "Help", "Kernel 3: matmul_add")


def test_search_finds_what_the_page_prints(open_page, deep):
    page = open_page(deep)
    for query, expected, numbers in [
        ("1", "Kernel 1: matmul_add", {1}),
        ("kernel 12", "Kernel 12: matmul_add_tanh", {12}),
        ("Kernel 7: matmul_add", "Kernel 7: matmul_add", {7}),
        ("t1", "Buffer t1", {1, 2}),
        ("layer.1", "encoder.layer.1", {2, 3}),
        ("encoder.layer.11", "encoder.layer.11", {22, 23}),
        ("encoder.layer.1.2", "Kernel 3: matmul_add", {3}),
        ("TANH layer.1", "Kernel 2: matmul_add_tanh", {2}),
    ]:
        assert search(page, query) == "1 found" and set(map(int, column(page, "number"))) == numbers, query
        press(page, "Enter")
        assert title(page) == expected and lies_in(area(page, ".box.chosen > .outline"), area(page, "#graph"))
        press(page, "Escape")
        assert title(page) == expected and len(column(page, "number")) == 24
        press(page, "Tab")
    assert search(page, "(.*[") == "0 found" and not column(page, "number")


def test_escape_goes_back_and_expand_keeps_the_kernel(visit, deep):
    page = visit(deep)
    start = each(page, ".box", "e.getBoundingClientRect().y")
    for number in ("20", "5"):
        search(page, number)
        press(page, "Enter", "Tab")
    for button in ("#open-all", "#close-all"):
        assert page.evaluate(f"{FOCUSED}.matches({button!r})")
        press(page, "Enter", "Tab")
        assert lies_in(area(page, ".box.chosen > .outline"), area(page, "#graph")) and title(page).startswith(
            "Kernel 5"
        )
    press(page, "/", "Escape", "Escape")
    assert title(page).startswith("Kernel 20") and page.evaluate("location.hash") == "#kernel=20"
    assert lies_in(area(page, ".box.kernel.chosen > .outline"), area(page, "#graph"))
    press(page, "Escape", "Escape")
    assert title(page) == "The model" and each(page, ".box", "e.getBoundingClientRect().y") == start


def test_a_url_points_to_a_kernel(visit, deep):
    page = visit(deep, "kernel=17&view=llvm")
    assert title(page) == "Kernel 17: matmul_add" and "define " in one(page, "#code")
    assert lies_in(area(page, ".box.chosen > .outline"), area(page, "#graph"))
    assert lies_in(area(page, "tr.chosen"), area(page, "#table-pane"))
    search(page, "layer.3")
    press(page, "Enter")
    assert page.evaluate("location.hash") == "#module=encoder.layer.3&view=llvm"
    back = "new Promise((done) => (onhashchange = () => location.hash.includes('kernel') && done(), history.back()))"
    page.evaluate(back)
    assert title(page) == "Kernel 17: matmul_add"
    for wrong in ("kernel=99&view=constructor", "module=<img src=x>%&__proto__=1"):
        assert title(visit(deep, wrong)) == "The model"


def test_names_stay_text_in_the_page_and_its_url(visit, tmp_path):
    path = written(hy.compile(hostile_graph()), tmp_path, title=HOSTILE)
    page, addresses = visit(path), {}
    assert one(page, "#title") == HOSTILE
    tab_to(page, ".box")
    for _ in each(page, ".box"):
        press(page, "Enter", "ArrowDown")
        assert HOSTILE in one(page, "#details")
        addresses[urlsplit(page.evaluate("location.href")).fragment] = title(page)
    assert page.evaluate("window.planted") is None and (len(each(page, "img")), len(each(page, "script"))) == (0, 2)
    assert len(addresses) == len(each(page, ".box"))
    named = {address: text for address, text in addresses.items() if "kernel=" not in address}
    assert parse_qs(next(iter(named))) == {"input": [HOSTILE]} and len(named) == 3
    (module,) = (address for address in named if address.startswith("module="))
    assert set("".join(addresses)).isdisjoint("<>\"' \n") and title(visit(path, module)) == f"{HOSTILE}.0"


def test_two_fingers_zoom_and_one_pans(visit, deep):
    page = visit(deep, "kernel=4")
    start = area(page, ".box.chosen > .outline")
    x, y = start["x"] + start["width"] / 2, start["y"] + start["height"] / 2
    touch(page, [(x - gap, y) for gap in (30, 45, 60)], [(x + gap, y) for gap in (30, 45, 60)])
    zoomed = area(page, ".box.chosen > .outline")
    assert zoomed["width"] == pytest.approx(2 * start["width"], rel=0.03)
    assert (zoomed["x"] + zoomed["width"] / 2, zoomed["y"] + zoomed["height"] / 2) == pytest.approx((x, y), abs=3)
    touch(page, [(x, y + step) for step in (0, 30, 60)])
    assert area(page, ".box.chosen > .outline")["y"] == pytest.approx(zoomed["y"] + 60, abs=1)
    assert title(page).startswith("Kernel 4")  # neither was a tap


def test_a_gpu_report(open_page, tmp_path, gpu):
    program = hy.compile(net_graph(), device=gpu)
    page = open_page(written(program, tmp_path))
    assert one(page, "#target").startswith("GPU") and each(page, "[role=tab]") == [
        "Roofline",
        "Memory",
        "Loops",
        "WGSL",
    ]
    assert len(column(page, "name")) == len(program.kernels) and not page.evaluate(FLAWS)
    assert len(each(page, "#roofline .mark")) > 4 and each(page, ".roof")
    search(page, "2")
    press(page, "Enter")
    tab_to(page, "[role=tab]")
    press(page, "ArrowRight", "Enter")
    assert len(each(page, "#memory .mark")) == len(program._executable.plan.lifetimes)
    assert one(page, "#live h3").startswith("Live at kernel 2") and each(page, "#live .link")
    press(page, "End", "Enter")
    assert one(page, "#code") == re.sub("// Kernel 2 .*\n", "", program.source("wgsl", 2)) and "@compute" in one(
        page, "#code"
    )
