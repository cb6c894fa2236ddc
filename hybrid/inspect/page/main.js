// Ties the parts together: the header, the choice that they all show, and the search.

function choose(box) {
  graphState.chosen = box;
  markGraph();
  markKernel();
  showDetails(box);
  kernels[box?.kernel]?.row.scrollIntoView({ block: "nearest" });
}

function markKernel() {
  const number = `${graphState.chosen?.kernel}`;
  markChosen(document, "[data-kernel]", (element) => element.dataset.kernel === number);
  for (const element of document.querySelectorAll(".mark.chosen")) element.parentNode.append(element); // to the front
}

function chooseAndReveal(box) {
  reveal(box);
  choose(box);
}

function drawHeader() {
  const { device, threads, ...rest } = summary.target;
  const sizes = Object.entries(summary.sizes).map(([name, size]) => `${name} = ${size}`);
  const target = [device.toUpperCase(), ...Object.values(rest), threads && counted(threads, "thread"), ...sizes];
  document.title = byId("title").textContent = content.title;
  byId("target").textContent = target.filter(Boolean).join(" · ");
  replaceContent(byId("totals"), figures([
    ["one call", quantity(totalSeconds, "s")],
    ["of the roofline", percent(sum(kernels.map((kernel) => kernel.roofline * kernel.share)))],
    ["kernels", `${kernels.length}`],
    ["traced nodes", `${sum(Object.values(summary.operations).flatMap(Object.values))}`],
    ["FLOPs", quantity(summary.flops)],
    ["parameters", quantity(summary.parameters)],
    ["weights", quantity(summary.weight_bytes, "B")],
    ["arena", quantity(summary.arena_bytes, "B")],
  ]));
}

// Every word must occur. Enter goes to the next match, and Shift-Enter to the one before.
function listenToSearch() {
  const input = byId("search");
  const texts = boxes.map((box) => {
    const sources = (box.sources ?? []).flatMap((number) => Object.values(content.sources[number]));
    return [box.label, ...sources].join("\n").toLowerCase();
  });
  let [matches, current] = [[], -1];
  input.addEventListener("input", () => {
    const words = input.value.toLowerCase().split(/\s+/).filter(Boolean);
    matches = words.length ? boxes.filter((box) => words.every((word) => texts[box.id].includes(word))) : [];
    current = -1;
    graphState.found = new Set(matches);
    const shown = new Set(matches.map((box) => box.kernel));
    for (const kernel of kernels) kernel.row.hidden = words.length > 0 && !shown.has(kernel.kernel);
    byId("matches").value = words.length ? `${matches.length} found` : "";
    markGraph();
  });
  input.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !matches.length) return;
    current = (event.shiftKey ? Math.max(current, 0) - 1 + matches.length : current + 1) % matches.length;
    byId("matches").value = `${current + 1} of ${matches.length}`;
    chooseAndReveal(matches[current]);
  });
  document.addEventListener("keydown", (event) => {
    if (event.key === "Escape") choose(null);
    if (event.key === "/" && event.target !== input) {
      event.preventDefault();
      input.select();
    }
  });
}

function drawCharts() {
  drawRoofline();
  drawMemory();
  markKernel();
}

drawHeader();
drawTable();
drawCharts();
openOverview();
drawGraph();
fitGraph(0.85);
showDetails(null);
listenToGestures();
listenToSearch();
window.addEventListener("resize", drawCharts);
byId("open-all").addEventListener("click", () => openAll(true));
byId("close-all").addEventListener("click", () => openAll(false));
byId("fit").addEventListener("click", () => fitGraph());
