// The memory chart: where each temporary buffer lies while which kernels run, and the list of those that are live.

const placed = buffers.filter((buffer) => buffer.bytes).sort((a, b) => a.first - b.first);
// A kernel may write its result over an operand that nothing needs later. Those bytes count once.
const endings = new Map(placed.filter(({ first, last }) => first < last).map((buffer) => [`${buffer.last} ${buffer.offset}`, buffer]));
const overwrittenBy = (buffer) => endings.get(`${buffer.first} ${buffer.offset}`);
const liveBytes = bytesLiveAtEachKernel();
const peakKernel = liveBytes.indexOf(largest(liveBytes));
const MAX_LISTED = 200;

function bytesLiveAtEachKernel() {
  const changes = Array(kernels.length + 1).fill(0);
  for (const buffer of placed) {
    changes[overwrittenBy(buffer) ? buffer.first + 1 : buffer.first] += buffer.bytes;
    changes[buffer.last + 1] -= buffer.bytes;
  }
  let total = 0;
  return kernels.map((_, number) => (total += changes[number]));
}

const sizeText = (buffer) => (buffer.bytes === undefined ? "size from data" : quantity(buffer.bytes, "B"));
const lifeText = ({ first, last }) => (first === last ? `during kernel ${first}` : `from kernel ${first} to ${last}`);

function drawMemory() {
  const chart = byId("memory");
  const xAxis = { ...linearAxis("kernel", Math.max(kernels.length - 1, 1), String), low: -0.5, high: Math.max(kernels.length, 1) - 0.5 };
  const yAxis = linearAxis("place in working memory", summary.arena_bytes || 1, (size) => quantity(size, "B"));
  const { grid, x, y } = chartFrame(chart, { ...xAxis, ticks: xAxis.ticks.filter((tick) => tick < kernels.length) }, yAxis);
  const [top, bottom] = [y(yAxis.high), y(0)];
  const span = (first, last) => ({ x: x(first - 0.5), width: Math.max(x(last + 0.5) - x(first - 0.5), 1) });
  const loops = content.loops.map(({ label, first, last }) =>
    svg("rect", { class: "loop", ...span(first, last), y: top, height: bottom - top }, svg("title", {}, label)));
  const marks = placed.map((buffer) => {
    const height = Math.max(y(buffer.offset) - y(buffer.offset + buffer.bytes), 2);
    const place = { ...span(buffer.first, buffer.last), y: y(buffer.offset) - height, height };
    return mark("rect", buffer, "", place, `${buffer.title}, ${typeText(buffer)}, ${sizeText(buffer)}, is live ${lifeText(buffer)}.`);
  });
  const line = (name, kernel) => svg("line", { class: name, x1: x(kernel), x2: x(kernel), y1: top - 4, y2: bottom });
  const pointer = svg("path", { class: "peak", d: `M${x(peakKernel) - 4} ${top - 7}h8l-4 6z` });
  const peak = placed.length ? [line("peak", peakKernel), pointer] : [];
  redraw(chart, grid, loops, marks, peak, kernels[chosen?.kernel] ? line("now", chosen.kernel) : null, svg("g", { class: "overlay" }));
  const isChosen = (buffer) => (chosen?.kind === "buffer" ? buffer === chosen : buffer.writers.includes(chosen?.kernel));
  markChosen(chart, ".mark", (element) => isChosen(itemOf(element)));
  pointAtMemory();
  redraw(byId("peak"), placed.length
    ? [`peak of ${quantity(liveBytes[peakKernel], "B")}, at `, link(kernels[peakKernel].box, `kernel ${peakKernel}`)]
    : "no peak: there is no working memory");
  byId("loop-key").hidden = !loops.length;
  listLiveBuffers(chosen?.kernel ?? peakKernel);
}

function pointAtMemory() {
  const element = pointedMark(byId("memory"));
  byId("memory-note").textContent = element?.getAttribute("aria-label") ?? "Each block is a buffer, for as long as it holds its memory.";
  byId("memory").querySelector(".overlay")?.replaceChildren(...(element ? [outline(element)] : []));
}

function listLiveBuffers(number) {
  const live = buffers.filter(({ first, last }) => first <= number && number <= last).sort((a, b) => (b.bytes ?? 0) - (a.bytes ?? 0));
  function use(buffer) {
    if (buffer.first === number && overwrittenBy(buffer)) return `written over ${overwrittenBy(buffer).label}`;
    return buffer.writers.includes(number) ? "written" : buffer.readers.includes(number) ? "read" : "kept";
  }
  redraw(byId("live"), number < 0 ? [] : [
    html("h3", {}, `Live at kernel ${number}: ${quantity(liveBytes[number], "B")}`),
    rowsOf(live.slice(0, MAX_LISTED).map((buffer) => [link(buffer, buffer.label), sizeText(buffer), muted(use(buffer))])),
    live.length > MAX_LISTED ? muted(`and ${live.length - MAX_LISTED} smaller ones`) : null,
  ]);
}
