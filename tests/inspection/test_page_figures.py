"""What the report's charts and figures say, and whether it can be read."""

import re

import numpy as np
import pytest

import hybrid as hy
from hybrid import nn
from hybrid.ir.base.text import quantity
from hybrid.ir.plan.steps import Loop, entries, flattened
from tests.inspection.models import Steered, steered_input
from tests.inspection.pages import ALL_TEXT, area, column, each, figures, lies_in, one, settle, title, written

# For each text on the screen, its contrast with what lies behind it, as WCAG defines that.
CONTRASTS = """() => {
  const paint = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
  const luminance = (...colours) => {
    for (const colour of colours) (paint.fillStyle = colour), paint.fillRect(0, 0, 1, 1);
    const linear = (part) => (part <= 10 ? part / 3294.6 : ((part / 255 + 0.055) / 1.055) ** 2.4);
    const [red, green, blue] = [...paint.getImageData(0, 0, 1, 1).data].map(linear);
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
  };
  const behind = (e) => (e ? [...behind(e.parentElement), getComputedStyle(e).backgroundColor] : []);
  const hasText = (e) => [...e.childNodes].some((node) => node.nodeType === Node.TEXT_NODE && node.data.trim());
  return [...document.querySelectorAll("body *")].filter((e) => hasText(e) && e.getClientRects().length).map((e) => {
    const body = e.closest(".face")?.querySelector(".body");
    const back = luminance(...behind(e), ...(body ? [getComputedStyle(body).fill] : []));
    const front = luminance(getComputedStyle(e)[e instanceof SVGElement ? "fill" : "color"]);
    return [Math.max(back / front, front / back), e.textContent];
  });
}"""


class Mixed(nn.Module):
    """Products, which int8 can do, and between them work that stays in float32. Its names are long."""

    def __init__(self):
        super().__init__()
        self.residual_stages_of_the_encoder = nn.ModuleDict(
            {
                "convolution_before_normalization": nn.Sequential(
                    nn.Linear(256, 256), nn.LayerNorm(256), nn.Linear(256, 64)
                )
            }
        )

    def forward(self, x):
        (layers,) = self.residual_stages_of_the_encoder.values()
        return layers(x).softmax(-1)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    x = np.ones((128, 256), np.float32)
    return written(hy.compile(Mixed(), x, precision="int8"), tmp_path_factory.mktemp("mixed"), x)


@pytest.fixture(scope="module")
def looped(tmp_path_factory):
    program = hy.compile(Steered(), steered_input())
    return program, written(program, tmp_path_factory.mktemp("looped"), steered_input())


def numbers_in(text):
    return [float(each) for each in re.findall(r"-?\d+\.?\d*(?:e-?\d+)?", text)]


@pytest.mark.slow
def test_each_kernel_lies_under_the_roof_that_its_panel_names(open_page, mixed):
    page = open_page(mixed)
    assert sorted(text.split(",")[0] for text in each(page, "#roofline .halo")) == ["float32", "int8"]
    roofs, kinds = each(page, ".roof", "e.getAttribute('d')"), set()
    for number in column(page, "number"):
        page.click(f"tr[data-kernel='{number}']")
        roof, panel = one(page, ".roof.own", "e.getAttribute('d')"), one(page, "#details")
        x0, y0, ridge, top, _ = numbers_in(roof)
        x, y = one(page, "#roofline .mark.chosen", "((b) => [b.x + b.width / 2, b.y + b.height / 2])(e.getBBox())")
        bound = re.search(r"Bound by (\w+)", panel)[1]
        assert roof in roofs and each(page, f"#roofline .mark.chosen.{bound}")
        assert abs(x - ridge) < 0.1 or (bound == "compute") == (x > ridge)
        # Its distance from the roof, on the chart's own scale, is the share that the panel gives.
        (low, y_low), *_, (high, y_high) = each(
            page, "#roofline text.end:not(.halo)", "[e.textContent, +e.getAttribute('y')]"
        )
        low, high = (float(tick.replace("k", "e3")) for tick in (low, high))
        above = max(top, y0 + (top - y0) * (x - x0) / (ridge - x0))
        share = (high / low) ** ((above - y) / (y_low - y_high))
        (shown,) = numbers_in(figures(page, "#details")["of the roofline"])
        assert 100 * share == pytest.approx(shown, abs=1.01, rel=0.01)  # a busy machine's roof may lie far too low
        kinds.add(top)
    assert len(kinds) == 2


@pytest.mark.slow
def test_the_memory_chart_has_the_peak_and_the_live_buffers(open_page, looped):
    program, path = looped
    plan, page = program._executable.plan, open_page(path, "view=memory")
    names = {node: f"t{number}" for number, node in enumerate(plan.lifetimes)}
    sizes = {names[node]: node.type.nbytes for node in names if not plan.is_late(node.type.numel)}
    # What a loop takes from before it, each of its iterations needs again.
    (loop,) = (flattened(entry.body) for entry in entries(plan.schedule) if isinstance(entry, Loop))

    def used(steps):
        return {names[node] for step in steps for node in step.buffers if node in names}

    carried = used(plan.steps[: plan.steps.index(loop[0])]) & used(loop)
    assert carried - used(loop[-1:])
    peak_text, listed_first, totals = one(page, "#peak"), one(page, "#live h3"), []
    for number, step in enumerate(plan.steps):
        page.dispatch_event(f"tr[data-kernel='{number}']", "click")
        live = set(each(page, "#live .link"))
        assert live >= used(plan.steps[: number + 1]) & used(plan.steps[number:]) | (carried if step in loop else set())
        line = area(page, "#memory .now")
        crossed = each(page, "#memory .mark", "[e.ariaLabel.split(/[ ,]/)[1], e.getBoundingClientRect().toJSON()]")
        assert {name for name, box in crossed if box["left"] < line["x"] < box["right"]} == live & sizes.keys()
        totals.append(sum(sizes.get(name, 0) for name in live))
    peak, most = totals.index(max(totals)), quantity(max(totals), "B")
    assert (peak_text, listed_first) == (f"peak of {most}, at kernel {peak}", f"Live at kernel {peak}: {most}")
    page.click("#peak .link")
    assert area(page, "#memory line.peak")["x"] == pytest.approx(area(page, "#memory .now")["x"], abs=1)
    assert one(page, "#memory .loop").startswith("for ")


@pytest.mark.slow
def test_a_result_that_is_written_over_its_operand_counts_once(open_page, tmp_path):
    first, second, third, last = (nn.Linear(64, 64) for _ in range(4))

    def model(x):
        x = first(x).relu()
        return last(x + third(second(x).relu()))

    x = np.ones((32, 64), np.float32)
    page = open_page(written(hy.compile(model, x), tmp_path, x), "kernel=2&view=memory")
    assert each(page, "#live .link") == ["t0", "t1", "t2"] and "written over t0" in one(page, "#live")
    assert one(page, "#live h3") == f"Live at kernel 2: {quantity(2 * x.nbytes, 'B')}"


@pytest.mark.slow
def test_the_two_counts_of_flops_have_two_names(open_page, tmp_path):
    x = np.ones((1, 64, 16, 16), np.float32)
    program = hy.compile(nn.Conv2d(64, 64, 3, padding=1), x)
    executed = [each.flops for each in program.profile(x).kernels]
    page = open_page(written(program, tmp_path, x), f"kernel={np.argmax(executed)}")
    totals = figures(page, "#totals")
    assert totals["model FLOPs"] == quantity(2 * 16 * 16 * 9 * 64 * 64) != totals["executed FLOPs"]
    assert totals["executed FLOPs"] == quantity(sum(executed))
    assert figures(page, "#details")["executed FLOPs"] == quantity(max(executed))
    assert not re.search(r"(?<!model )(?<!executed )FLOPs", page.locator("body").inner_text())


@pytest.mark.slow
@pytest.mark.parametrize(("width", "height"), [(1280, 720), (1024, 768), (360, 740)])
def test_nothing_is_cut_off(open_page, mixed, width, height):
    page = open_page(mixed, "kernel=1&view=asm")
    page.set_viewport_size({"width": width, "height": height})
    settle(page)
    assert "residual_stages_of_the_encoder.convolution_before_normalization.0" in column(page, "place")
    cut = each(
        page, "html, header, #table-pane, td, #details, .bar", "e.scrollWidth > e.clientWidth + 1 && e.outerHTML"
    )
    assert not any(cut)
    code = area(page, "#code")
    assert code["width"] > min(550, width - 30) and code["height"] > 300
    if width > 900:
        assert code["bottom"] <= height and one(page, "html", "e.scrollHeight") == height
    if width < 900:  # the details are far below, so a button leads there, and nothing else moves the page
        page.locator(".box.op > .face").first.dispatch_event("click")
        assert page.evaluate("scrollY") == 0
        page.click("#to-details")
        assert lies_in(area(page, "#details h2"), {"left": 0, "top": 0, "right": width, "bottom": height})


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_contrast(open_page, looped, scheme):
    page = open_page(looped[1], "kernel=5&view=memory")
    page.emulate_media(color_scheme=scheme)
    settle(page)
    page.click("#open-all")
    contrasts = []
    for query in ("", "add", "x"):
        page.fill("#search", query)
        assert not query or each(page, ".box.found")
        contrasts += page.evaluate(CONTRASTS)
    assert len(contrasts) > 300 and min(contrasts)[0] >= 4.5, min(contrasts)


@pytest.mark.slow
def test_the_page_uses_no_private_words(open_page, looped):
    page = open_page(looped[1])
    text = re.sub(r"<code>.*?</code>", "", page.evaluate(ALL_TEXT)) + one(page, "header") + one(page, "#help")
    assert "Why the kernel ends here" in text and title(page).startswith("Buffer")
    assert not re.findall(r".{20}\b(?:anchors?|units?|turns?\d*|arena)\b", text)
