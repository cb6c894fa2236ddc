// The chosen item, which all parts of the page show; the way back from it; and its URL.

let chosen = null;
const trail = []; // what was chosen before, each with the graph as it then was
const MAX_TRAIL = 100;

function show(item) {
  chosen = item;
  markGraph();
  markTable();
  showDetails();
  drawView();
  byId("back").setAttribute("aria-disabled", !trail.length);
  byId("to-details").textContent = item?.title ?? "";
}

function remember(next) {
  if (next === chosen) return;
  trail.push({ item: chosen, open: new Set(groups.filter((group) => group.open)), view: { ...view } });
  if (trail.length > MAX_TRAIL) trail.splice(1, 1);
}

function choose(item) {
  remember(item);
  show(item);
  writeAddress();
}

function chooseAndReveal(item) {
  choose(item);
  reveal(item.box);
}

function chooseView(name) {
  shownView = name;
  drawView();
  writeAddress();
}

function restore({ item, open, view: { x, y, scale } }) {
  for (const group of groups) group.open = open.has(group);
  drawGraph();
  moveView(x, y, scale);
  show(item);
}

function goBack() {
  if (!trail.length) return;
  restore(trail.pop());
  writeAddress();
}

// With nothing after "#", a browser would scroll to the top.
function writeAddress() {
  location.hash = [chosen?.address, (!chosen || shownView !== "roofline") && `view=${shownView}`].filter(Boolean).join("&");
}

// An address is only ever looked up among the items' own. One that is not there shows the whole model.
function followAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const name = VIEWS.has(fields.get("view")) ? fields.get("view") : "roofline";
  fields.delete("view");
  const item = itemsByAddress.get(`${fields}`) ?? null;
  if (item === chosen && name === shownView) return;
  shownView = name;
  if (item === chosen) return drawView();
  if (item === trail.at(-1)?.item) return restore(trail.pop());
  remember(item);
  show(item);
  if (item) reveal(item.box);
}
