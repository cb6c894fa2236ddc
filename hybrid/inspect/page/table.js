// The sortable table of kernels.

const longestSeconds = largest(kernels.map((kernel) => kernel.seconds));
const placeOf = (kernel) => kernel.module || kernel.source;
// A column sorts by its `value`, which it also shows unless it has a `text`.
const COLUMNS = [
  { key: "number", title: "#", value: (k) => k.kernel },
  { key: "name", title: "Kernel", words: true, value: (k) => k.name, text: (k) => breakable(k.name, /(?<=_)/) },
  { key: "place", title: "Module", words: true, value: placeOf, text: (k) => breakable(placeOf(k)) },
  { key: "time", title: "Time", value: (k) => k.seconds, text: (k) => quantity(k.seconds, "s"), meter: (k) => k.seconds / longestSeconds },
  { key: "flops", title: "GFLOP/s", value: (k) => k.flops_per_second, text: (k) => billions(k.flops_per_second) },
  { key: "bytes", title: "GB/s", value: (k) => k.bytes_per_second, text: (k) => billions(k.bytes_per_second) },
  { key: "roofline", title: "Roofline", value: (k) => k.roofline, text: (k) => percent(k.roofline), meter: (k) => k.roofline },
];
const tableBody = byId("kernels").tBodies[0];

function drawTable() {
  const classes = (column) => `${column.key} ${column.words ? "left" : "right"}`;
  const headings = COLUMNS.map((column) =>
    html("th", { class: classes(column) }, html("button", { onclick: () => sortTable(column) }, column.title)));
  byId("kernels").tHead.append(html("tr", {}, headings));
  for (const kernel of kernels) {
    const cells = COLUMNS.map((column) => {
      const style = column.meter && `--fill:${100 * (column.meter(kernel) || 0)}%`;
      return html("td", { class: classes(column), style }, (column.text ?? column.value)(kernel));
    });
    kernel.row = html("tr", { "data-kernel": kernel.kernel, tabindex: -1, onclick: () => chooseAndReveal(kernel.box) }, cells);
  }
  sortTable(COLUMNS.find((column) => column.key === "time"));
  walkByKeys(tableBody, "tr:not([hidden])", (row) => row.click(), ["ArrowUp"], ["ArrowDown"]);
}

// Figures start with the largest, and names and numbers with the first. A second click reverses the order.
function sortTable({ key, words, value }) {
  const heading = byId("kernels").querySelector(`th.${key}`);
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : words || key === "number";
  byId("kernels").querySelector("th[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const compare = words ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  const sorted = kernels.toSorted((a, b) => compare(value(a), value(b)) * (ascending ? 1 : -1));
  replaceContent(tableBody, sorted.map((kernel) => kernel.row));
  markTable();
}

// Only the table scrolls to the chosen row. `scrollIntoView` would move a phone's whole page too.
function markTable() {
  const row = kernels[chosen?.kernel]?.row;
  markChosen(tableBody, "tr", (each) => each === row);
  if (!row || row.hidden) return;
  const pane = byId("table-pane");
  const top = row.offsetTop - byId("kernels").tHead.offsetHeight;
  pane.scrollTop = clamp(pane.scrollTop, row.offsetTop + row.offsetHeight - pane.clientHeight + 2, top);
}
