// The roofline chart. Each kernel has a roof of its own: flat at the peak for its type of arithmetic, and sloped by the
// bandwidth for as much data as it touches. It is bound by memory if it lies under the slope.

const plotted = kernels.filter((kernel) => kernel.flops_per_second && kernel.bytes).sort((a, b) => b.seconds - a.seconds);
const intensityOf = (kernel) => kernel.flops / kernel.bytes;
let roofPath;

function drawRoofline() {
  const chart = byId("roofline");
  const peaks = new Map(plotted.map((kernel) => [kernel.precision, kernel.peak]));
  if (!peaks.size) return replaceContent(chart), pointAtRoofline();
  const ridges = plotted.map((kernel) => kernel.peak / kernel.bandwidth);
  const xAxis = logAxis("executed FLOPs per byte", [...plotted.map(intensityOf), smallest(ridges) / 4, largest(ridges) * 3]);
  const rates = plotted.flatMap((kernel) => [kernel.flops_per_second, kernel.peak, kernel.peak / 8]);
  const yAxis = logAxis("GFLOP/s", rates.map((rate) => rate / 1e9));
  const { grid, x, y: yOfBillions } = chartFrame(chart, xAxis, yAxis);
  const y = (rate) => yOfBillions(rate / 1e9);
  roofPath = ({ peak, bandwidth }) => {
    const start = Math.max(xAxis.low, (yAxis.low * 1e9) / bandwidth);
    return `M${x(start)} ${y(start * bandwidth)}L${x(peak / bandwidth)} ${y(peak)}H${x(xAxis.high)}`;
  };
  const marks = plotted.map((kernel) => {
    const [cx, cy, r] = [x(intensityOf(kernel)), y(kernel.flops_per_second), 3.5 + 12 * Math.sqrt(kernel.share)];
    const d = kernel.bound === "compute"
      ? `M${cx - r} ${cy}a${r} ${r} 0 1 0 ${2 * r} 0a${r} ${r} 0 1 0 ${-2 * r} 0z`
      : `M${cx - 1.2 * r} ${cy}L${cx} ${cy - 1.2 * r}L${cx + 1.2 * r} ${cy}L${cx} ${cy + 1.2 * r}z`;
    return mark("path", kernel.box, kernel.bound, { d }, `${kernel.box.title} is bound by ${kernel.bound}: ${rateText(kernel)}.`);
  });
  // A label starts where its roof becomes flat, since the marks of matrix products gather at the right end.
  // Of two peaks that lie close together, the lower one's label goes under its line.
  const labels = [...peaks].sort(([, a], [, b]) => b - a).map(([precision, peak], n, all) => {
    const crowded = n && y(peak) - y(all[n - 1][1]) < 14;
    const ridge = smallest(ridges.filter((_, number) => plotted[number].precision === precision));
    const place = { x: Math.min(x(ridge), x(xAxis.high) - 125), y: y(peak) + (crowded ? 12 : -5) };
    return svg("text", { class: "halo", ...place }, `${precision}, ${quantity(peak, "FLOP/s")}`);
  });
  redraw(chart, grid,
    [...new Set(plotted.map(roofPath))].map((d) => svg("path", { class: "roof", d })),
    marks, labels, svg("g", { class: "overlay" }));
  markChosen(chart, ".mark", (element) => itemOf(element).kernel === chosen?.kernel);
  pointAtRoofline();
}

function pointAtRoofline() {
  const chart = byId("roofline");
  const element = pointedMark(chart) ?? chart.querySelector(".mark.chosen");
  const missing = kernels.length - plotted.length;
  const idle = kernels[chosen?.kernel] && `${kernels[chosen.kernel].box.title} did no arithmetic in this call, so it has no mark.`;
  const left = missing ? ` Not shown: ${counted(missing, "kernel")} with no arithmetic.` : "";
  const general = `The lines are the machine's limits. Point at a kernel to see the one that holds for it.${left}`;
  byId("roofline-note").textContent = element?.getAttribute("aria-label") ?? idle ?? general;
  const own = element ? [svg("path", { class: "roof own", d: roofPath(kernels[itemOf(element).kernel]) }), outline(element)] : [];
  chart.querySelector(".overlay")?.replaceChildren(...own);
}
