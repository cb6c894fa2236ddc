// The panel about the chosen item, or about the whole model.

const KINDS = { source: "given", view: "reshaping", pointwise: "elementwise", contraction: "products", assemble: "joining" };

const heading = (text) => html("h3", {}, text);
const section = (title, parts) => (parts.length ? [heading(title), parts] : []);
const entry = (...parts) => html("div", { class: "entry" }, parts);

function showDetails() {
  const title = chosen?.title ?? "The model";
  redraw(byId("about"), html("h2", {}, chosen?.kind === "module" ? breakable(title) : title), about(chosen));
  byId("details").scrollTop = 0;
}

function about(item) {
  if (!item) return aboutModel();
  if (item.kind === "buffer") return aboutBuffer(item);
  if (item.kernel !== null) return aboutKernel(item);
  return item.children ? aboutGroup(item) : muted(`${roleOf(item)}, ${typeText(item)}`);
}

function aboutModel() {
  const ports = (types) => Object.entries(types).map(([name, type]) => entry(name, html("code", {}, type)));
  const counts = (operations) => Object.entries(operations).map(([name, count]) => `${count} ${name}`).join(", ");
  const weights = Object.entries(summary.encodings).map(([name, bytes]) => html("div", {}, `${quantity(bytes, "B")} of ${name}`));
  const passes = summary.passes.map(([name, before, after]) => [muted(name), `${before} → ${after}`]);
  return [
    muted("Choose a box, a row or a mark to see where it comes from, its time and its code."),
    section("Inputs", ports(summary.inputs)),
    section("Outputs", ports(summary.outputs)),
    section("State", ports(summary.state)),
    section("Control flow", ports(summary.control)),
    section("Weights before packing", weights),
    heading("Operations in the model"),
    rowsOf(Object.entries(summary.operations).map(([kind, operations]) => [muted(KINDS[kind] ?? kind), counts(operations)])),
    section("Nodes before and after each compiler pass", passes.length ? [rowsOf(passes)] : []),
  ];
}

function aboutGroup(box) {
  const total = (key) => sum(box.kernels.map((kernel) => kernel[key]));
  const slowest = box.kernels.toSorted((a, b) => b.seconds - a.seconds).slice(0, 12);
  const rows = slowest.map((kernel) => [quantity(kernel.seconds, "s"), kernelLink(kernel)]);
  return [
    box.kind === "region" ? muted(breakable(box.module)) : null,
    html("dl", {}, figures([
      ["time", quantity(box.seconds, "s")],
      ["of the call", percent(total("share"), 1)],
      ["kernels", `${box.kernels.length}`],
      ["executed FLOPs", quantity(total("flops"))],
    ])),
    section("Slowest kernels", rows.length ? [rowsOf(rows)] : []),
  ];
}

function aboutBuffer(buffer) {
  const place = buffer.offset === undefined ? "" : ` at offset ${buffer.offset.toLocaleString("en")}`;
  const life = `${sizeText(buffer)}${place}, live ${lifeText(buffer)}`;
  const writes = buffer.writers.flatMap((number) => kernels[number].writes.filter((write) => write.buffer === buffer.id));
  return [
    muted(typeText(buffer)),
    muted(buffer.first === undefined ? "an output or state, outside the working memory" : life),
    section("Why it is written to memory", [...new Set(writes.map((write) => write.reason))].map((reason) => entry(`Because ${reason}.`))),
    section("Written by", kernelLinks(buffer.writers)),
    section("Read by", kernelLinks(buffer.readers)),
  ];
}

function aboutKernel(box) {
  const kernel = kernels[box.kernel];
  const constants = box.constants?.length ? `; constants ${box.constants.map(typeText).join(", ")}` : "";
  return [
    box.kind === "op"
      ? [muted(`${typeText(box)}${constants}`), html("div", {}, "in kernel ", kernelLink(kernel))]
      : muted(breakable(kernel.module)),
    html("dl", {}, figures([
      ["time", quantity(kernel.seconds, "s")],
      ["of the call", percent(kernel.share, 1)],
      ["of the roofline", percent(kernel.roofline)],
      ["executed FLOPs", quantity(kernel.flops)],
      ["bytes touched", quantity(kernel.bytes, "B")],
    ])),
    muted(kernel.launches ? `Bound by ${kernel.bound}: ${rateText(kernel)}.` : "It did not run in this call."),
    kernel.around.length ? muted(`Ran ${counted(kernel.launches, "time")}, inside: ${kernel.around.join(" › ")}`) : null,
    section("Source", sourceEntries(kernel.sources, new Set(box.sources))),
    section("Why the kernel ends here", kernel.writes.map(writeEntry)),
  ];
}

function rateText(kernel) {
  if (kernel.bound === "memory") return `${quantity(kernel.bytes_per_second, "B/s")} of a possible ${quantity(kernel.bandwidth, "B/s")}`;
  return `${quantity(kernel.flops_per_second, "FLOP/s")} of a possible ${quantity(kernel.peak, "FLOP/s")} in ${kernel.precision}`;
}

// One entry for each place in the model. Those of the chosen operation are marked.
function sourceEntries(numbers, own) {
  const places = Map.groupBy(numbers, (n) => JSON.stringify([content.sources[n].module, content.sources[n].source]));
  return [...places.values()].map((members) => {
    const { module, source, line } = content.sources[members[0]];
    return html("div", { class: members.some((n) => own.has(n)) ? "entry chosen" : "entry" },
      html("b", {}, members.map((n) => content.sources[n].operation).join(", ")),
      line && html("code", {}, line),
      muted(breakable([module, source].filter(Boolean).join(" · "))));
  });
}

function writeEntry(write) {
  const buffer = buffers[write.buffer];
  return entry(
    link(buffer, buffer.label), ` (${typeText(buffer)}) is written to memory because ${write.reason}.`,
    buffer.readers.length ? muted("Read by ", kernelLinks(buffer.readers)) : null);
}

function kernelLinks(numbers, most = 8) {
  const links = numbers.slice(0, most).flatMap((number, position) => [position ? ", " : "", kernelLink(kernels[number])]);
  return numbers.length > most ? [...links, ` and ${numbers.length - most} more`] : links;
}
