// Pans and zooms the graph: by mouse, touch and keyboard.

const view = { x: 0, y: 0, scale: 1 };
const graphArea = () => byId("graph").getBoundingClientRect();

function moveView(x, y, scale = view.scale) {
  Object.assign(view, { x, y, scale });
  byId("canvas").setAttribute("transform", `translate(${x} ${y}) scale(${scale})`);
}

const panBy = (x, y) => moveView(view.x + x, view.y + y);

// The point of the window that is given, or else the graph's middle, stays where it is.
function zoomBy(wanted, point) {
  const { left, top, width, height } = graphArea();
  const [x, y] = point ? [point.x - left, point.y - top] : [width / 2, height / 2];
  const factor = clamp(view.scale * wanted, 0.002, 4) / view.scale;
  moveView(x - (x - view.x) * factor, y - (y - view.y) * factor, view.scale * factor);
}

// Shows the whole graph, or its top if that would take a smaller scale than `least`.
function fitGraph(least = 0) {
  const { width, height } = graphArea();
  const root = boxes[0];
  const scale = clamp(Math.min(width / root.width, Math.max(height / root.height, least)), least * 0.7, 1.15);
  const top = Math.max((height - root.height * scale) / 2, 0) - HEADER_HEIGHT * scale * 0.5;
  moveView((width - root.width * scale) / 2, top, scale);
}

function centreOn(box) {
  const { width, height } = graphArea();
  const { x, y } = position(box);
  const scale = clamp(width / boxes[0].width, 0.66, Math.max(view.scale, 1));
  const whole = boxes[0].width * scale <= width + 1;
  const centre = whole ? boxes[0].width / 2 : x + box.width / 2;
  const left = Math.max(width / 2 - centre * scale, PADDING - x * scale); // a wide group's name is at its left
  moveView(left, Math.max((height - box.height * scale) / 2, PADDING) - y * scale, scale);
}

// Pans as little as it takes to show the box's name.
function keepInView(box) {
  const area = graphArea();
  const { x, y } = position(box);
  const shift = (start, length, room) => Math.max(Math.min(0, room - 2 * PADDING - start - length), 2 * PADDING - start);
  panBy(
    shift(view.x + x * view.scale, BOX_WIDTH * view.scale, area.width),
    shift(view.y + y * view.scale, CLOSED_HEIGHT * view.scale, area.height));
}

function listenToViewKeys() {
  const [step, factor] = [60, 1.25];
  const actions = { "zoom-in": () => zoomBy(factor), "zoom-out": () => zoomBy(1 / factor), fit: () => fitGraph() };
  for (const [id, action] of Object.entries(actions)) byId(id).addEventListener("click", action);
  onKeys(byId("graph"), {
    "Shift+ArrowUp": () => panBy(0, step),
    "Shift+ArrowDown": () => panBy(0, -step),
    "Shift+ArrowLeft": () => panBy(step, 0),
    "Shift+ArrowRight": () => panBy(-step, 0),
    "+": actions["zoom-in"],
    "=": actions["zoom-in"],
    "-": actions["zoom-out"],
    0: actions.fit,
  });
}

function listenToGestures() {
  const graph = byId("graph");
  const pointOf = (event) => ({ x: event.clientX, y: event.clientY });
  const distance = (a, b) => Math.hypot(a.x - b.x, a.y - b.y);
  graph.addEventListener("wheel", (event) => {
    event.preventDefault();
    // A pinch on a touchpad arrives as the wheel with Ctrl.
    if (event.ctrlKey || event.metaKey) zoomBy(Math.exp(-clamp(event.deltaY, -25, 25) / 100), pointOf(event));
    else panBy(-event.deltaX, -event.deltaY);
  }, { passive: false });

  const pointers = new Map(); // where each one that is down was last seen
  graph.addEventListener("pointerdown", (event) => event.button || pointers.set(event.pointerId, pointOf(event)));
  for (const name of ["pointerup", "pointercancel"]) window.addEventListener(name, (event) => pointers.delete(event.pointerId));
  graph.addEventListener("pointermove", (event) => {
    const id = event.pointerId;
    const [before, now] = [pointers.get(id), pointOf(event)];
    if (!before || (!graph.hasPointerCapture(id) && distance(before, now) <= 4)) return;
    graph.setPointerCapture(id); // so that a drag does not end as a click
    pointers.set(id, now);
    const other = [...pointers.values()].find((point) => point !== now);
    const pace = other ? 0.5 : 1; // of two fingers, the point between them counts
    panBy((now.x - before.x) * pace, (now.y - before.y) * pace);
    if (other) zoomBy((distance(now, other) || 1) / (distance(before, other) || 1), { x: (now.x + other.x) / 2, y: (now.y + other.y) / 2 });
  });
}
