// The sortable table of kernels.

const longestSeconds = largest(kernels.map((kernel) => kernel.seconds));
const COLUMNS = [
  { key: "kernel", title: "#", width: "38px", text: (k) => k.kernel },
  { key: "name", title: "Kernel", width: "22%", words: true, text: (k) => k.name },
  { key: "module", title: "Module", words: true, text: (k) => k.module, path: true },
  { key: "seconds", title: "Time", width: "64px", text: (k) => quantity(k.seconds, "s"), meter: (k) => ["heat", k.seconds / longestSeconds] },
  { key: "flops_per_second", title: "GFLOP/s", width: "70px", text: (k) => (k.flops_per_second / 1e9).toFixed(1) },
  { key: "bytes_per_second", title: "GB/s", width: "48px", text: (k) => (k.bytes_per_second / 1e9).toFixed(1) },
  { key: "roofline", title: "Roofline", width: "70px", text: (k) => percent(k.roofline), meter: (k) => ["kernel", k.roofline] },
];

function drawTable() {
  const side = (column) => (column.words ? "left" : "right");
  const headings = COLUMNS.map((column) =>
    html("th", { class: side(column), style: `width:${column.width ?? "auto"}`, "data-key": column.key },
      html("button", { onclick: () => sortTable(column) }, column.title)));
  byId("kernels").tHead.append(html("tr", {}, headings));
  for (const kernel of kernels) {
    const cells = COLUMNS.map((column) => {
      const [colour, share] = column.meter?.(kernel) ?? [];
      const classes = [side(column), column.path ? "muted path" : "", colour ? "metered" : ""].join(" ");
      const style = colour ? `--meter:var(--${colour});--fill:${percent(share || 0)}` : "";
      const text = html("bdi", {}, `${column.text(kernel)}`);
      return html("td", { class: classes, style, title: column.words ? kernel[column.key] : "" }, text);
    });
    kernel.row = html("tr", { "data-kernel": kernel.kernel, onclick: () => chooseAndReveal(kernel.box) }, cells);
  }
  sortTable(COLUMNS.find((column) => column.key === "seconds"));
}

// Figures start with the largest, and names and numbers with the first. A second click turns the order round.
function sortTable({ key, words }) {
  const table = byId("kernels");
  const heading = table.querySelector(`th[data-key="${key}"]`);
  const before = heading.getAttribute("aria-sort");
  const ascending = before ? before === "descending" : words || key === "kernel";
  table.querySelector("th[aria-sort]")?.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", ascending ? "ascending" : "descending");
  const compare = words ? new Intl.Collator("en", { numeric: true }).compare : (a, b) => a - b;
  const sorted = kernels.toSorted((a, b) => compare(a[key], b[key]) * (ascending ? 1 : -1));
  replaceContent(table.tBodies[0], sorted.map((kernel) => kernel.row));
}
