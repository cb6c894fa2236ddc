// Draws the header, and starts the page.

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
    ["model FLOPs", quantity(summary.flops)],
    ["executed FLOPs", quantity(sum(kernels.map((kernel) => kernel.flops)))],
    ["parameters", quantity(summary.parameters)],
    ["packed weights", quantity(summary.weight_bytes, "B")],
    ["working memory", quantity(summary.arena_bytes, "B")],
  ]));
}

drawHeader();
drawTable();
drawTabs();
openOverview();
drawGraph();
fitGraph(0.85);
show(null);
followAddress();

listenToGestures();
listenToViewKeys();
listenToGraphKeys();
listenToSearch();
window.addEventListener("hashchange", followAddress);
byId("open-all").addEventListener("click", () => openAll(true));
byId("close-all").addEventListener("click", () => openAll(false));
byId("back").addEventListener("click", () => (goBack(), trail.length || byId("details").focus()));
byId("to-details").addEventListener("click", () => (byId("details").focus(), byId("details").scrollIntoView()));
// Not `autofocus`, which a browser also tries at load, and reports as blocked if something has the focus by then.
byId("help").addEventListener("toggle", (event) => event.newState === "open" && byId("help").focus());
onKeys(document, { Escape: () => (byId("help").matches(":popover-open") ? byId("help").hidePopover() : goBack()) });
