// Draws the graph, and opens and closes its groups.

const FONT_FAMILY = getComputedStyle(document.body).fontFamily;
const [LABEL_FONT, NOTE_FONT] = [`600 12px ${FONT_FAMILY}`, `10.5px ${FONT_FAMILY}`];
const SHAPE_LETTER_WIDTH = 6;
const ruler = document.createElement("canvas").getContext("2d");
const groups = boxes.slice(1).filter((box) => box.children);

// The box itself, or the closed group that hides it.
const inView = (box) => ancestors(box).findLast((each) => !each.open) ?? box;
const focusBox = (box) => byId("canvas").querySelector(`.box[data-id="${box.id}"]`)?.focus({ preventScroll: true });

function textWidth(text, font) {
  if (ruler.font !== font) ruler.font = font;
  return ruler.measureText(text).width;
}

function shortened(text, font, room, keepEnd = false) {
  let shown = text;
  for (let length = text.length, width; length > 1 && (width = textWidth(shown, font)) > room; ) {
    length = Math.max(Math.min(length - 1, Math.floor((length * room) / width)), 1);
    shown = keepEnd ? `…${text.slice(-length)}` : `${text.slice(0, length)}…`;
  }
  return shown;
}

function drawGraph() {
  const focused = boxes[byId("canvas").querySelector(":focus")?.dataset.id];
  replaceContent(byId("canvas"), drawInside(measure(boxes[0])));
  if (focused) focusBox(inView(focused));
  markGraph();
}

function drawInside(group) {
  const wires = group.wires.flatMap(({ value, trunk, branches }) => [
    svg("path", { class: `wire from-${value.kind}`, d: trunk, "data-id": value.id }),
    ...branches.map(({ path, ends, far }) => {
      const marker = ends ? "url(#arrow)" : "none";
      return svg("path", { class: `wire from-${value.kind} ${far ? "far" : ""}`, d: path, "data-id": value.id, "marker-end": marker });
    }),
  ]);
  return [...wires, ...group.children.map(drawBox), ...shapeLabels(group.wires)];
}

// From the right, leaving out those that would run into their neighbour.
function shapeLabels(wires) {
  const taken = new Map(); // by height, where the last label starts
  const labelled = wires.filter((wire) => wire.shapes.length).sort((a, b) => b.origin.x - a.origin.x);
  return labelled.flatMap(({ origin: { x, y }, shapes }) => {
    const text = shapes.slice(0, 2).join(", ") + (shapes[2] ? ", …" : "");
    if (x + 7 + text.length * SHAPE_LETTER_WIDTH > (taken.get(y) ?? Infinity)) return [];
    taken.set(y, x);
    return [svg("text", { class: "shape", x: x + 7, y: y + 9 }, text)];
  });
}

function drawBox(box) {
  const { width, height } = box;
  const rx = box.kind === "input" || box.kind === "output" ? height / 2 : 6;
  const family = box.kind === "op" ? box.family : "";
  const description = [box.title, box.kind === "kernel" && kernels[box.kernel].module].filter(Boolean).join(", ");
  const face = svg("g", { class: "face", onclick: () => choose(box), ondblclick: () => toggle(box) },
    svg("rect", { class: "body", width, height: box.children && box.open ? HEADER_HEIGHT : height, rx }),
    box.children ? groupFace(box) : leafFace(box),
    svg("title", {}, description));
  const role = { role: "treeitem", tabindex: -1, "aria-label": description, "aria-expanded": box.children && box.open };
  return svg("g", { class: `box ${box.kind} ${family}`, "data-id": box.id, transform: `translate(${box.x} ${box.y})`, ...role },
    box.children && box.open ? svg("g", { role: "group" }, drawInside(box)) : null,
    face,
    svg("rect", { class: "outline", width, height, rx }),
    svg("rect", { class: "ring", x: -4, y: -4, width: width + 8, height: height + 8, rx: rx + 4 }));
}

function leafFace(box) {
  const y = LEAF_HEIGHT / 2;
  const label = shortened(box.label, LABEL_FONT, BOX_WIDTH - 62);
  const note = box.kind === "op" ? lastParts(content.sources[box.sources[0]].module, 1) : roleOf(box);
  const room = BOX_WIDTH - 30 - textWidth(label, LABEL_FONT);
  return [
    svg("text", { class: "label", x: 10, y }, label),
    svg("text", { class: "note end", x: BOX_WIDTH - 10, y }, shortened(note, NOTE_FONT, room, true)),
  ];
}

function groupFace(box) {
  const y = HEADER_HEIGHT / 2;
  const share = box.seconds / (totalSeconds || 1);
  const label = box.kind === "kernel" ? `${box.kernel} ${box.label}` : box.label;
  const note = box.kind === "kernel" ? lastParts(kernels[box.kernel].module, 2) : counted(box.kernels.length, "kernel");
  const time = quantity(box.seconds, "s");
  const room = box.width - 40 - textWidth(time, NOTE_FONT);
  const onclick = (event) => (event.stopPropagation(), toggle(box));
  return [
    svg("text", { class: "label", x: 24, y }, shortened(label, LABEL_FONT, box.open ? room : box.width - 30, box.kind === "module")),
    svg("text", { class: "note end", x: box.width - 8, y: box.open ? y : 31 }, time),
    box.open ? null : svg("text", { class: "note", x: 24, y: 31 }, shortened(note, NOTE_FONT, room, true)),
    svg("rect", { class: "heat", x: 5, y: (box.open ? HEADER_HEIGHT : box.height) - 3, width: share * (box.width - 10), height: 2.5 }),
    svg("g", { class: "toggle", onclick, ondblclick: (event) => event.stopPropagation() },
      svg("rect", { width: 24, height: HEADER_HEIGHT }),
      svg("path", { d: box.open ? "M8 11l4 4 4-4" : "M10 9l4 4-4 4" })),
  ];
}

// A closed group takes the marks of what is hidden in it.
function markGraph() {
  const found = new Set(matches.map((item) => inView(item.box)));
  const marked = chosen && inView(chosen.box);
  for (const element of byId("canvas").querySelectorAll(".box")) {
    element.classList.toggle("found", found.has(boxes[element.dataset.id]));
  }
  markChosen(byId("canvas"), ".box", (element) => boxes[element.dataset.id] === marked);
  for (const element of byId("canvas").querySelectorAll(".wire")) {
    element.classList.toggle("lit", boxes[element.dataset.id] === chosen);
  }
}

// Opens or closes groups, while `steady`, or the group that hides it, stays where it is on the screen.
function setOpen(groups, open, steady) {
  const before = position(inView(steady));
  for (const group of groups) group.open = open;
  drawGraph();
  const after = position(inView(steady));
  panBy((before.x - after.x) * view.scale, (before.y - after.y) * view.scale);
}

function toggle(box) {
  if (box.children) setOpen([box], !box.open, box);
}

function openAll(open) {
  setOpen(groups, open, boxes[0]);
  if (chosen) centreOn(inView(chosen.box));
  else fitGraph(0.6);
}

// Opens level after level, for as long as the result can be taken in at a glance.
function openOverview(budget = 16) {
  for (let level = boxes[0].children; level.length; level = level.flatMap((box) => box.children)) {
    const modules = level.filter((box) => box.children && (box.kind !== "kernel" || kernels.length <= 10));
    budget -= sum(modules.map((box) => (box.kind === "kernel" ? 0 : box.children.length)));
    if (budget < 0) break;
    level = modules;
    for (const box of level) box.open = true;
    if (measure(boxes[0]).width * 0.6 > graphArea().width) return level.forEach((box) => (box.open = false));
  }
}

function reveal(box) {
  const closed = [...ancestors(box), ...(box.kind === "kernel" ? [box] : [])].filter((each) => !each.open);
  if (closed.length) setOpen(closed, true, box);
  centreOn(box);
}

// As in a tree of folders: Right opens a group and then enters it, and Left closes it and then leaves it.
function listenToGraphKeys() {
  const graph = byId("graph");
  const boxOf = (element) => boxes[element.dataset.id] ?? boxes[0].children[0]; // a click beside the boxes leaves the focus on the graph
  onKeys(graph, {
    ArrowRight(element) {
      const box = boxOf(element);
      if (box.children && box.open) focusBox(box.children[0]);
      else toggle(box);
    },
    ArrowLeft(element) {
      const box = boxOf(element);
      if (box.children && box.open) toggle(box);
      else focusBox(box.parent);
    },
  });
  walkByKeys(graph, ".box", (element) => choose(boxOf(element)), ["ArrowUp"], ["ArrowDown"]);
  // Only after a key, since a box that is redrawn takes the focus again, and the pointer must not lose what it points at.
  graph.addEventListener("keyup", ({ key, target }) => key === "Tab" && keepInView(boxOf(target)));
  graph.addEventListener("keydown", ({ key, shiftKey }) => {
    if (!shiftKey && /^(Arrow|Page|Home|End)/.test(key)) keepInView(boxOf(document.activeElement));
  });
}
