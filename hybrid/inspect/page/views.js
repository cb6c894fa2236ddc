// The tabs beside the details: the two charts, and the chosen kernel's code.

const LANGUAGES = { loops: "Loops", llvm: "LLVM IR", asm: "Assembly", wgsl: "WGSL" };
const VIEWS = new Map([
  ["roofline", { title: "Roofline", panel: "roofline-view", draw: drawRoofline }],
  ["memory", { title: "Memory", panel: "memory-view", draw: drawMemory }],
  ...Object.keys(kernels[0]?.code ?? {}).map((name) => [name, { title: LANGUAGES[name], panel: "code", draw: drawCode }]),
]);
let shownView = "roofline";

function drawTabs() {
  fill(byId("tabs"), {}, [...VIEWS].map(([name, { title, panel }]) =>
    html("button", { role: "tab", value: name, tabindex: -1, "aria-controls": panel, onclick: () => chooseView(name) }, title)));
  walkByKeys(byId("tabs"), "button", (tab) => tab.click());
  listenToMarks(byId("roofline"), pointAtRoofline);
  listenToMarks(byId("memory"), pointAtMemory);
  byId("code").addEventListener("keydown", (event) => {
    if (event.key !== "a" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault(); // which would select the whole page
    getSelection().selectAllChildren(byId("code"));
  });
  new ResizeObserver(drawView).observe(byId("views"));
}

function drawView() {
  const { panel, draw } = VIEWS.get(shownView);
  for (const each of byId("views").querySelectorAll("[role=tabpanel]")) each.hidden = each.id !== panel;
  markChosen(byId("tabs"), "button", (tab) => tab.value === shownView);
  draw();
}

function drawCode() {
  const [code, kernel] = [byId("code"), kernels[chosen?.kernel]];
  const text = kernel?.code[shownView].map((number) => content.texts[number]).join("\n") ?? "Choose a kernel to see its code.";
  if (code.textContent === text) return;
  code.textContent = text;
  code.scrollTo(0, 0);
}
