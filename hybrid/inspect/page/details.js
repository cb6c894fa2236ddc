// The panel about the chosen box, or about the whole model.

const LANGUAGES = { loops: "Loops", llvm: "LLVM IR", asm: "Assembly", wgsl: "WGSL" };
let language = "loops";

const heading = (text) => html("h3", {}, text);
const section = (title, parts) => (parts.length ? [heading(title), ...parts] : []);
const muted = (text) => html("div", { class: "muted" }, text);
const rowsOf = (rows) => html("table", {}, rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)))));
const kernelLink = (kernel) =>
  html("button", { class: "link", onclick: () => chooseAndReveal(kernel.box) }, `${kernel.kernel} ${kernel.name}`);

function showDetails(box) {
  const parts = !box ? aboutModel() : box.kernel !== null ? aboutKernel(box) : box.children ? aboutGroup(box) : aboutPort(box);
  replaceContent(byId("details"), parts);
  byId("details").scrollTop = 0;
}

function aboutModel() {
  const ports = (types) => Object.entries(types).map(([name, type]) => html("div", { class: "entry" }, name, html("code", {}, type)));
  const counts = (operations) => Object.entries(operations).map(([name, count]) => `${count} ${name}`).join(", ");
  const passes = summary.passes.map(([name, before, after]) => [muted(name), `${before} → ${after}`]);
  return [
    html("h2", {}, "The model"),
    muted("Click an operation, a row or a mark to see its source, its kernel and its code."),
    heading("Inputs"), ...ports(summary.inputs),
    heading("Outputs"), ...ports(summary.outputs),
    ...section("State", ports(summary.state)),
    ...section("Control flow", ports(summary.control)),
    ...section("Weights", Object.entries(summary.encodings).map(([name, bytes]) => html("div", {}, `${quantity(bytes, "B")} of ${name}`))),
    heading("Operations as traced"),
    rowsOf(Object.entries(summary.operations).map(([kind, operations]) => [muted(kind), counts(operations)])),
    ...section("Nodes before and after each pass", passes.length ? [rowsOf(passes)] : []),
  ];
}

function aboutPort(box) {
  return [html("h2", {}, box.label), muted(`${roleOf(box)}, ${typeText(box)}`)];
}

function aboutGroup(box) {
  const total = (key) => sum(box.kernels.map((kernel) => kernel[key]));
  const path = [box, ...ancestors(box)].filter((each) => each.kind === "module" && each.label).reverse();
  const slowest = box.kernels.toSorted((a, b) => b.seconds - a.seconds).slice(0, 12);
  return [
    html("h2", {}, box.label),
    muted(path.map((each) => each.label).join(".")),
    html("dl", {}, figures([
      ["time", quantity(box.seconds, "s")],
      ["share", percent(total("share"), 1)],
      ["kernels", `${box.kernels.length}`],
      ["FLOPs", quantity(total("flops"))],
    ])),
    heading("Slowest kernels"),
    rowsOf(slowest.map((kernel) => [quantity(kernel.seconds, "s"), kernelLink(kernel)])),
  ];
}

function aboutKernel(box) {
  const kernel = kernels[box.kernel];
  const isOperation = box.kind === "op";
  const constants = box.constants?.length ? `; constants ${box.constants.map(typeText).join(", ")}` : "";
  return [
    html("h2", {}, isOperation ? box.label : `Kernel ${kernel.kernel}: ${kernel.name}`),
    isOperation ? muted(`${typeText(box)}${constants}`) : muted(kernel.module),
    isOperation ? html("div", {}, "in kernel ", kernelLink(kernel)) : null,
    html("dl", {}, figures([
      ["time", quantity(kernel.seconds, "s")],
      ["share", percent(kernel.share, 1)],
      ["GFLOP/s", (kernel.flops_per_second / 1e9).toFixed(1)],
      ["GB/s", (kernel.bytes_per_second / 1e9).toFixed(1)],
      ["roofline", percent(kernel.roofline)],
    ])),
    muted(`${quantity(kernel.flops, "FLOP")} on ${quantity(kernel.bytes, "B")}, bound by ${kernel.bound}`),
    kernel.around.length ? muted(`${kernel.launches.toLocaleString("en")} launched in this call, inside: ${kernel.around.join(" › ")}`) : null,
    heading("Source"),
    ...sourceEntries(kernel.sources, new Set(box.sources)),
    heading("Why the kernel ends here"),
    ...kernel.writes.map(writeEntry),
    heading("Code"),
    ...codeViewer(kernel),
  ];
}

// One entry for each place in the model. Those of the chosen operation are marked.
function sourceEntries(numbers, own) {
  const places = Map.groupBy(numbers, (n) => JSON.stringify([content.sources[n].module, content.sources[n].source]));
  return [...places.values()].map((members) => {
    const { module, source, line } = content.sources[members[0]];
    return html("div", { class: members.some((n) => own.has(n)) ? "entry chosen" : "entry" },
      html("b", {}, members.map((n) => content.sources[n].operation).join(", ")),
      line && html("code", {}, line),
      muted([module, source].filter(Boolean).join(" · ")));
  });
}

function writeEntry(write) {
  const readers = write.readers.slice(0, 8).flatMap((number, position) => [position ? ", " : "Read by ", kernelLink(kernels[number])]);
  return html("div", { class: "entry" },
    html("b", {}, write.buffer), ` (${typeText(write)}) is written to memory because ${write.reason}.`,
    muted([...readers, write.readers.length > 8 ? ` and ${write.readers.length - 8} more` : ""]));
}

function codeViewer(kernel) {
  const code = html("pre", { id: "code" });
  const tabs = Object.keys(kernel.code).map((name) => html("button", { value: name, onclick: () => show(name) }, LANGUAGES[name]));
  function show(name) {
    language = name;
    code.textContent = kernel.code[name].map((number) => content.texts[number]).join("\n");
    for (const tab of tabs) tab.setAttribute("aria-pressed", tab.value === name);
  }
  show(language);
  return [html("div", { class: "tabs" }, tabs), code];
}
