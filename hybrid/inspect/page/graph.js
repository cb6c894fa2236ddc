// Draws the graph, and pans and zooms it.

const FONT_FAMILY = getComputedStyle(document.body).fontFamily;
const [LABEL_FONT, NOTE_FONT] = [`600 12px ${FONT_FAMILY}`, `10.5px ${FONT_FAMILY}`];
const ruler = document.createElement("canvas").getContext("2d");
const view = { x: 0, y: 0, scale: 1 };
const graphState = { chosen: null, found: new Set() };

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
  replaceContent(byId("canvas"), drawInside(measure(boxes[0])));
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
  const shapes = group.wires
    .filter((wire) => wire.shapes.length)
    .map(({ origin, shapes }) =>
      svg("text", { class: "shape", x: origin.x + 7, y: origin.y + 9 }, shapes.slice(0, 2).join(", "), shapes[2] ? ", …" : ""));
  return [...wires, ...group.children.map(drawBox), ...shapes];
}

function drawBox(box) {
  const { width, height } = box;
  const rx = box.kind === "input" || box.kind === "output" ? height / 2 : 6;
  const family = box.kind === "op" ? box.family : "";
  const face = svg("g", { class: "face", onclick: () => choose(box), ondblclick: () => toggle(box) },
    svg("rect", { class: "body", width, height: box.children && box.open ? HEADER_HEIGHT : height, rx }),
    box.children ? groupFace(box) : leafFace(box),
    svg("title", {}, box.kind === "kernel" ? `${box.label}\n${kernels[box.kernel].module}` : box.label));
  return svg("g", { class: `box ${box.kind} ${family}`, "data-id": box.id, transform: `translate(${box.x} ${box.y})` },
    box.children && box.open ? drawInside(box) : null,
    face,
    svg("rect", { class: "outline", width, height, rx }));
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
  const shown = (box) => ancestors(box).findLast((each) => !each.open) ?? box;
  const found = new Set([...graphState.found].map(shown));
  const chosen = graphState.chosen && shown(graphState.chosen);
  for (const element of byId("canvas").querySelectorAll(".box")) {
    element.classList.toggle("found", found.has(boxes[element.dataset.id]));
    element.classList.toggle("chosen", boxes[element.dataset.id] === chosen);
  }
  for (const element of byId("canvas").querySelectorAll(".wire")) {
    element.classList.toggle("lit", boxes[element.dataset.id] === graphState.chosen);
  }
}

function moveView(x, y, scale = view.scale) {
  Object.assign(view, { x, y, scale });
  byId("canvas").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
}

// The box's header stays under the pointer.
function toggle(box) {
  if (!box.children) return;
  const before = position(box);
  box.open = !box.open;
  drawGraph();
  const after = position(box);
  moveView(view.x + (before.x - after.x) * view.scale, view.y + (before.y - after.y) * view.scale);
}

function openAll(open) {
  for (const box of boxes.slice(1)) box.open = open;
  drawGraph();
  fitGraph(0.6);
}

// Opens level after level, for as long as the result can be taken in at a glance.
function openOverview(budget = 16) {
  for (let level = boxes[0].children; level.length; level = level.flatMap((box) => box.children)) {
    const modules = level.filter((box) => box.children && (box.kind !== "kernel" || kernels.length <= 10));
    budget -= sum(modules.map((box) => (box.kind === "kernel" ? 0 : box.children.length)));
    if (budget < 0) break;
    level = modules;
    for (const box of level) box.open = true;
  }
}

// Shows the whole graph, or its top if that would take a smaller scale than `least`.
function fitGraph(least = 0) {
  const { width, height } = byId("graph").getBoundingClientRect();
  const root = boxes[0];
  const scale = clamp(Math.min(width / root.width, Math.max(height / root.height, least)), least * 0.7, 1.15);
  const top = Math.max((height - root.height * scale) / 2, 0) - HEADER_HEIGHT * scale * 0.5;
  moveView((width - root.width * scale) / 2, top, scale);
}

function reveal(box) {
  const closed = [...ancestors(box), ...(box.kind === "kernel" ? [box] : [])].filter((each) => !each.open);
  for (const each of closed) each.open = true;
  if (closed.length) drawGraph();
  const { width, height } = byId("graph").getBoundingClientRect();
  const { x, y } = position(box);
  const scale = clamp(width / boxes[0].width, 0.66, Math.max(view.scale, 1));
  const whole = boxes[0].width * scale <= width + 1;
  const centre = whole ? boxes[0].width / 2 : x + box.width / 2;
  moveView(width / 2 - centre * scale, Math.max((height - box.height * scale) / 2, PADDING) - y * scale, scale);
}

function listenToGestures() {
  const graph = byId("graph");
  graph.addEventListener("wheel", (event) => {
    event.preventDefault();
    if (!event.ctrlKey && !event.metaKey) return moveView(view.x - event.deltaX, view.y - event.deltaY);
    const { left, top } = graph.getBoundingClientRect();
    const [x, y] = [event.clientX - left, event.clientY - top];
    const factor = clamp(view.scale * Math.exp(-clamp(event.deltaY, -25, 25) / 100), 0.002, 4) / view.scale;
    moveView(x - (x - view.x) * factor, y - (y - view.y) * factor, view.scale * factor);
  }, { passive: false });
  let grip = null;
  graph.addEventListener("pointerdown", (event) => (grip = { x: event.clientX, y: event.clientY, view: { ...view } }));
  graph.addEventListener("pointerup", () => (grip = null));
  graph.addEventListener("pointermove", (event) => {
    if (!grip || !event.buttons) return;
    const [dx, dy] = [event.clientX - grip.x, event.clientY - grip.y];
    // Capturing the pointer keeps a drag from ending as a click.
    if (Math.hypot(dx, dy) > 4) graph.setPointerCapture(event.pointerId);
    if (graph.hasPointerCapture(event.pointerId)) moveView(grip.view.x + dx, grip.view.y + dy);
  });
}
