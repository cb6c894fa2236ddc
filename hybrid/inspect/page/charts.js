// What the two charts share: axes, and marks that can be chosen.

const MARGIN = { left: 52, right: 12, top: 20, bottom: 34 };

// The grid, and the functions that place a value. An axis's ends and ticks are in the units that its `warp` takes.
function chartFrame(chart, xAxis, yAxis) {
  const { width, height } = chart.getBoundingClientRect();
  const scale = ({ low, high, warp = (value) => value }, start, end) => (value) =>
    start + ((warp(value) - warp(low)) / (warp(high) - warp(low))) * (end - start);
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const [x, y] = [scale(xAxis, left, right), scale(yAxis, bottom, top)];
  const grid = svg("g", { "aria-hidden": true },
    xAxis.ticks.map((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom }),
      svg("text", { class: "middle", x: x(tick), y: bottom + 14 }, xAxis.text(tick)),
    ]),
    yAxis.ticks.map((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { class: "end", x: left - 5, y: y(tick) + 3 }, yAxis.text(tick)),
    ]),
    svg("text", { class: "middle", x: (left + right) / 2, y: height - 5 }, xAxis.title),
    svg("text", { x: 8, y: 11 }, yAxis.title));
  return { grid, x, y };
}

function logAxis(title, values) {
  const [first, last] = [Math.log10(smallest(values) / 1.6), Math.log10(largest(values) * 1.6)];
  const powers = Array.from({ length: Math.floor(last) - Math.floor(first) + 1 }, (_, n) => Math.floor(first) + n);
  const [low, high] = [10 ** first, 10 ** last];
  const ticks = powers.flatMap((power) => (last - first < 2.5 ? [1, 2, 5] : [1]).map((digit) => Number(`${digit}e${power}`)));
  const text = (tick) => (tick < 1000 ? `${tick}` : `${tick / 1000}k`);
  return { title, low, high, text, warp: Math.log10, ticks: ticks.filter((tick) => low <= tick && tick <= high) };
}

function linearAxis(title, high, text) {
  const power = 10 ** Math.floor(Math.log10(high / 5));
  const step = Math.max([1, 2, 5, 10].find((factor) => high / (factor * power) <= 5) * power, 1);
  return { title, low: 0, high, text, ticks: Array.from({ length: Math.floor(high / step) + 1 }, (_, n) => n * step) };
}

// A mark stands for an item. The line under its chart describes the one that is pointed at, or has the focus.
function mark(tag, item, classes, attributes, description) {
  const role = { role: "option", tabindex: -1, "aria-label": description };
  return svg(tag, { class: `mark ${classes}`, "data-id": item.address, onclick: () => chooseAndReveal(item), ...role, ...attributes });
}

const itemOf = (element) => itemsByAddress.get(element.dataset.id);

const pointedMark = (chart) => chart.querySelector(".mark:focus-visible") ?? chart.querySelector(".mark:hover");

function listenToMarks(chart, onPoint) {
  walkByKeys(chart, ".mark", (element) => chooseAndReveal(itemOf(element)));
  for (const name of ["pointerover", "pointerleave", "focusin", "focusout"]) chart.addEventListener(name, onPoint);
}

// Marks overlap, so the one that matters is outlined again on top of them all.
function outline(element) {
  const shape = [...element.attributes].filter(({ name }) => ["d", "x", "y", "width", "height"].includes(name));
  const kind = element.matches(":focus-visible") ? "focused" : "";
  return svg(element.tagName, { class: `marker ${kind}`, ...Object.fromEntries(shape.map(({ name, value }) => [name, value])) });
}
