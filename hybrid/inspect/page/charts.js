// The roofline plot and the memory timeline.

const MARGIN = { left: 50, right: 16, top: 10, bottom: 24 };

// Empties a chart, and draws its grid. A domain's ends and ticks are in the units that `warp` takes.
function startChart(id, xAxis, yAxis) {
  const chart = byId(id);
  const { width, height } = chart.getBoundingClientRect();
  const scale = ({ low, high, warp = (value) => value }, start, end) => (value) =>
    start + ((warp(value) - warp(low)) / (warp(high) - warp(low))) * (end - start);
  const [left, right, top, bottom] = [MARGIN.left, width - MARGIN.right, MARGIN.top, height - MARGIN.bottom];
  const [x, y] = [scale(xAxis, left, right), scale(yAxis, bottom, top)];
  chart.classList.add("chart");
  replaceContent(chart,
    xAxis.ticks.flatMap((tick) => [
      svg("line", { class: "grid", x1: x(tick), x2: x(tick), y1: top, y2: bottom }),
      svg("text", { x: x(tick), y: bottom + 14, "text-anchor": "middle" }, xAxis.text(tick)),
    ]),
    yAxis.ticks.flatMap((tick) => [
      svg("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      svg("text", { x: left - 5, y: y(tick) + 3, "text-anchor": "end" }, yAxis.text(tick)),
    ]));
  return { chart, x, y };
}

function logAxis(values) {
  const [first, last] = [Math.floor(Math.log10(smallest(values))), Math.ceil(Math.log10(largest(values)))];
  const ticks = Array.from({ length: last - first + 1 }, (_, n) => Number(`1e${first + n}`));
  return { low: ticks[0], high: ticks.at(-1), warp: Math.log10, ticks, text: (tick) => (tick < 1000 ? `${tick}` : `${tick / 1000}k`) };
}

function linearAxis(high, text) {
  const power = 10 ** Math.floor(Math.log10(high / 5));
  const step = Math.max([1, 2, 5, 10].find((factor) => high / (factor * power) <= 5) * power, 1);
  return { low: 0, high, text, ticks: Array.from({ length: Math.floor(high / step) + 1 }, (_, n) => n * step) };
}

function mark(tag, kernel, attributes, tip) {
  const onclick = () => chooseAndReveal(kernel.box);
  return svg(tag, { class: "mark", "data-kernel": kernel.kernel, onclick, ...attributes }, svg("title", {}, tip));
}

function drawRoofline() {
  const { peaks, bandwidths } = content.roofline;
  const peak = (peaks[summary.target.precision] ?? peaks.float32) / 1e9;
  const [cache, memory] = [largest(bandwidths.map(([, rate]) => rate)) / 1e9, bandwidths.at(-1)[1] / 1e9];
  const working = kernels.filter((kernel) => kernel.flops_per_second && kernel.bytes);
  const intensity = (kernel) => kernel.flops / kernel.bytes;
  const rate = (kernel) => kernel.flops_per_second / 1e9;
  const xAxis = logAxis([...working.map(intensity), peak / cache, (4 * peak) / memory]);
  const yAxis = logAxis([...working.map(rate), peak / 10, 1.6 * peak]);
  const { chart, x, y } = startChart("roofline", xAxis, yAxis);
  const slope = (bandwidth) => {
    const start = Math.max(xAxis.low, yAxis.low / bandwidth);
    return `M${x(start)} ${y(start * bandwidth)}L${x(peak / bandwidth)} ${y(peak)}H${x(xAxis.high)}`;
  };
  const legend = (line, text) => svg("text", { x: x(xAxis.high) - 4, y: y(yAxis.low) - 6 - 12 * line, "text-anchor": "end" }, text);
  fill(chart, {}, [
    svg("path", { class: "roof faint", d: slope(cache) }),
    svg("path", { class: "roof", d: slope(memory) }),
    legend(2, `peak ${quantity(peak * 1e9, "FLOP/s")}`),
    legend(1, `memory ${quantity(memory * 1e9, "B/s")}`),
    legend(0, `cache, dashed, ${quantity(cache * 1e9, "B/s")}`),
    working.toSorted((a, b) => b.seconds - a.seconds).map((kernel) => {
      const place = { cx: x(intensity(kernel)), cy: y(rate(kernel)), r: 2.5 + 14 * Math.sqrt(kernel.share) };
      return mark("circle", kernel, place, `${kernel.kernel} ${kernel.name}: ${percent(kernel.roofline)} of the roofline`);
    }),
  ]);
}

function drawMemory() {
  const xAxis = linearAxis(Math.max(kernels.length, 1), String);
  const { chart, x, y } = startChart("memory", xAxis, linearAxis(summary.arena_bytes || 1, (size) => quantity(size, "B")));
  fill(chart, {}, content.buffers.map(({ buffer, offset, bytes, first, last }) => {
    const height = Math.max(y(offset) - y(offset + bytes), 1.5);
    const place = { x: x(first), y: y(offset) - height, width: Math.max(x(last + 1) - x(first), 1), height };
    return mark("rect", kernels[first], place, `${buffer}: ${quantity(bytes, "B")}, kernels ${first} to ${last}`);
  }));
}
