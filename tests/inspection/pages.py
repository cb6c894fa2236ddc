"""What the tests of the report do with a page, in either browser."""

import json

import hybrid as hy

# What is wrong with the picture: siblings that overlap, a child outside its group, or a wire with a missing point.
FLAWS = """() => {
  const flaws = [...document.querySelectorAll(".wire")].filter((wire) => /NaN|undefined/.test(wire.getAttribute("d")));
  for (const group of boxes.filter((box) => box.children && [box, ...ancestors(box)].every((each) => each.open))) {
    for (const a of group.children) {
      const inside = a.x >= 0 && a.x + a.width <= group.width && a.y + a.height <= group.height;
      if (!inside) flaws.push(`${a.label} is outside`);
      for (const b of group.children) {
        if (a !== b && a.y === b.y && a.x <= b.x && b.x < a.x + a.width) flaws.push(`${a.label} covers ${b.label}`);
      }
    }
  }
  return flaws;
}"""

# The page's text for each item in each view but the code.
ALL_TEXT = """() => ["roofline", "memory"].flatMap((name) => [null, ...items].map((item) => {
  shownView = name;
  show(item);
  if (item) reveal(item.box);
  return document.querySelector("main").innerText + document.querySelector("#views").innerHTML;
})).join()"""


def written(program, folder, *inputs, **named):
    hy.inspect.report(program, folder / "report.html", *inputs, **named)
    return folder / "report.html"


def settle(page):
    """Waits for two frames, by which the page is painted, has its size, and has handled the input that it was sent."""
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(() => done())))")


def each(page, selector, value="e.textContent"):
    """An expression in `e`, for each element that the selector finds."""
    return page.evaluate(f"[...document.querySelectorAll({json.dumps(selector)})].map((e) => {value})")


def one(page, selector, value="e.textContent"):
    (found,) = each(page, selector, value)
    return found


def area(page, selector):
    return one(page, selector, "e.getBoundingClientRect().toJSON()")


def lies_in(inner, outer):
    sides = ("left", "right"), ("top", "bottom")
    return all(inner[low] >= outer[low] - 1 and inner[high] <= outer[high] + 1 for low, high in sides)


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def title(page):
    return one(page, "#details h2")


def column(page, name):
    return each(page, f"#kernels tbody tr:not([hidden]) td.{name}")


def figures(page, selector):
    return dict(zip(each(page, f"{selector} dt"), each(page, f"{selector} dd"), strict=True))


def touch(page, *fingers):
    """Each finger is a list of points, which all fingers pass together."""
    if hasattr(page, "touch"):
        page.touch(*fingers)
    else:
        _touch_in_chromium(page, fingers)
    settle(page)


def _touch_in_chromium(page, fingers):
    session = page.context.new_cdp_session(page)
    for step, points in enumerate(zip(*fingers, strict=True)):
        points = [{"x": x, "y": y, "id": number} for number, (x, y) in enumerate(points)]
        session.send("Input.dispatchTouchEvent", {"type": "touchMove" if step else "touchStart", "touchPoints": points})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
