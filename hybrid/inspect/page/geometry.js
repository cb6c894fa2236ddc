// Sizes and places the boxes that are in view. Graphviz arranged each group with its children closed,
// so an open child stretches the span that it lies in, which keeps the order and cannot make overlaps.

const BOX_WIDTH = 184; // as in layout.py
const [LEAF_HEIGHT, CLOSED_HEIGHT, HEADER_HEIGHT, PADDING] = [26, 44, 26, 10];
const [GAP_IN_KERNEL, GAP_BETWEEN_KERNELS] = [18, 36];

// Sets `width` and `height`, and for an open group its children's `x` and `y`, its `wires` and its `ports`.
function measure(box) {
  if (!box.children || !box.open) {
    return Object.assign(box, { width: BOX_WIDTH, height: box.children ? CLOSED_HEIGHT : LEAF_HEIGHT });
  }
  box.children.forEach(measure);
  const [centres, width] = stretchedCentres(box);
  const rows = rowSpans(box);
  box.children.forEach((child, slot) => {
    child.x = centres[slot] - child.width / 2;
    child.y = rows.get(box.slots[slot][0]).top;
  });
  Object.assign(box, { width, height: rows.get(rows.size - 2).top });
  routeWires(box, centres, rows);
  return box;
}

function stretchedCentres(group) {
  const spans = group.slots.map(([, x], slot) => {
    const half = slot < group.children.length ? BOX_WIDTH / 2 : 0;
    return [x - half, x + half];
  });
  const marks = [...new Set(spans.flat())].sort((a, b) => a - b);
  const moved = new Map(marks.map((mark) => [mark, mark - marks[0] + PADDING]));
  group.children.forEach((child, slot) => {
    const [left, right] = spans[slot];
    const missing = child.width - (moved.get(right) - moved.get(left));
    if (missing <= 0) return;
    for (const mark of marks) moved.set(mark, moved.get(mark) + missing * clamp((mark - left) / BOX_WIDTH, 0, 1));
  });
  const centres = spans.map(([left, right]) => (moved.get(left) + moved.get(right)) / 2);
  for (const [, [, ...lanes]] of group.routes) drawIn(group, centres, lanes);
  return [centres, moved.get(marks.at(-1)) + PADDING];
}

// A wire that passes on the outside keeps its distance from the boxes beside it, however wide those elsewhere grow.
function drawIn(group, centres, lanes) {
  const rows = new Set(lanes.map((lane) => group.slots[lane][0]));
  const beside = group.children.map((_, slot) => slot).filter((slot) => rows.has(group.slots[slot][0]));
  for (const side of beside.length ? [-1, 1] : []) {
    const before = largest(beside.map((slot) => side * group.slots[slot][1] + BOX_WIDTH / 2));
    const after = largest(beside.map((slot) => side * centres[slot] + group.children[slot].width / 2));
    const gaps = lanes.map((lane) => side * group.slots[lane][1] - before);
    if (gaps.some((gap) => gap <= 0)) continue;
    lanes.forEach((lane, n) => (centres[lane] = side * Math.min(side * centres[lane], after + gaps[n])));
  }
}

// By row number, from -1 for the header to one past the last row for the lower border.
function rowSpans(group) {
  const heights = [];
  group.children.forEach((child, slot) => {
    const [row] = group.slots[slot];
    heights[row] = Math.max(heights[row] ?? 0, child.height);
  });
  const gap = group.kind === "kernel" ? GAP_IN_KERNEL : GAP_BETWEEN_KERNELS;
  const margin = group.kind === "kernel" ? 14 : 22;
  const rows = new Map([[-1, { top: 0, bottom: HEADER_HEIGHT }]]);
  let y = HEADER_HEIGHT + margin;
  for (const [row, height = 0] of heights.entries()) {
    rows.set(row, { top: y, bottom: y + height });
    y += height + gap;
  }
  return rows.set(heights.length, { top: y - gap + margin, bottom: y - gap + margin });
}

// A route is a value's leaf, the slots of its trunk from the top down, and the slots that it ends at.
function routeWires(group, centres, rows) {
  const rowOf = (slot) => group.slots[slot][0];
  const isOpen = (child) => child.children && child.open;
  const leaving = Map.groupBy(group.routes, ([, trunk]) => trunk[0]);
  const heading = ([, trunk, targets]) => centres[trunk[1] ?? targets[0]];
  group.ports = new Map();
  group.wires = group.routes.map((route) => {
    const [value, [start, ...lanes], targets] = route;
    const source = group.children[start];
    const siblings = source ? leaving.get(start).sort((a, b) => heading(a) - heading(b)) : [route];
    let x = centres[start];
    if (!source) group.ports.set(value, x);
    else if (isOpen(source)) x = source.x + source.ports.get(value);
    else x = source.x + (source.width * (siblings.indexOf(route) + 1)) / (siblings.length + 1);
    const origin = { x, y: source ? source.y + source.height : 0 };
    const stops = [{ x, y: rows.get(rowOf(start)).bottom }];
    let trunk = `M${x} ${origin.y}V${stops[0].y}`;
    for (const lane of lanes) {
      const { top, bottom } = rows.get(rowOf(lane));
      trunk += `${curve(stops.at(-1), { x: centres[lane], y: top })}V${bottom}`;
      stops.push({ x: centres[lane], y: bottom });
    }
    const branches = targets.map((slot) => {
      const target = group.children[slot];
      const from = stops[rowOf(slot) - rowOf(start) - 1] ?? stops[0];
      let end = centres[slot];
      if (!target) group.ports.set(value, end);
      else if (isOpen(target)) end = target.x + target.ports.get(value);
      else end += clamp((from.x - end) / 2, -BOX_WIDTH / 3, BOX_WIDTH / 3);
      return {
        path: `M${from.x} ${from.y}${curve(from, { x: end, y: rows.get(rowOf(slot)).top })}`,
        ends: Boolean(target) && !isOpen(target),
        far: rowOf(slot) - rowOf(start) > stops.length,
      };
    });
    // A shape is written where the value meets a reader, and only once for values that leave side by side.
    const crowded = source && !isOpen(source) && route !== siblings.at(-1);
    const labelled = Boolean(source) && boxes[value].kind !== "size" && !crowded && targets.some((slot) => group.children[slot]);
    const shapes = labelled ? (isOpen(source) ? [route] : siblings).map(([each]) => shapeText(boxes[each])) : [];
    return { value: boxes[value], origin, trunk, branches, shapes: [...new Set(shapes)] };
  });
}

function curve(from, to) {
  const middle = (from.y + to.y) / 2;
  return `C${from.x} ${middle} ${to.x} ${middle} ${to.x} ${to.y}`;
}

// Where a box in view lies on the canvas.
function position(box) {
  const way = [box, ...ancestors(box)];
  return { x: sum(way.map((each) => each.x ?? 0)), y: sum(way.map((each) => each.y ?? 0)) };
}
