// Search: by any name that the page prints, or by words that must all occur.

let matches = [];
const plain = (text) => text.toLowerCase().replace(/\s+/g, " ").trim();

function namesOf({ kind, label, title, kernel }) {
  return (kind === "kernel" ? [title, `${kernel} ${label}`, kernels[kernel].module] : [title, label]).map(plain);
}

function textOf(item) {
  const sources = (item.sources ?? []).flatMap((number) => Object.values(content.sources[number]));
  return [item.label, item.kind === "kernel" ? kernels[item.kernel].module : (item.module ?? ""), ...sources].join("\n").toLowerCase();
}

// A number only matches a whole number, so `layer.1` is not found in `layer.10`.
function patternOf(word) {
  const literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
  return new RegExp(`${/^\d/.test(word) ? "(?<!\\d)" : ""}${literal}${/\d$/.test(word) ? "(?!\\d)" : ""}`);
}

// What has the query as its name comes first. A group stands for all that is in it, but for parts that have a word as their own.
function search(query) {
  const kernel = kernels[/^(?:kernel |#)?(\d+)$/.exec(query)?.[1]];
  if (kernel) return [kernel.box];
  const patterns = query.split(/[,·]? /).map(patternOf);
  const named = items.filter((item) => (item.names ??= namesOf(item)).includes(query));
  const worded = new Set(items.filter((item) => patterns.every((pattern) => pattern.test((item.text ??= textOf(item))))));
  const inFound = (item) => ancestors(item).some((group) => worded.has(group));
  const ownWord = (item) => item.kind !== "op" && patterns.some((pattern) => pattern.test(item.label.toLowerCase()));
  return [...new Set([...named, ...[...worded].filter((item) => !inFound(item) || ownWord(item))])];
}

// A buffer's kernels are those that use it.
function kernelNumbersOf(item) {
  if (item.kind === "buffer") return [...item.writers, ...item.readers];
  return item.kernel === null ? item.kernels.map((each) => each.kernel) : [item.kernel];
}

function listenToSearch() {
  const input = byId("search");
  let current;
  function update() {
    const query = plain(input.value);
    [matches, current] = [query ? search(query) : [], -1];
    const shown = new Set(matches.flatMap(kernelNumbersOf));
    for (const kernel of kernels) kernel.row.hidden = query !== "" && !shown.has(kernel.kernel);
    byId("matches").value = query && `${matches.length} found`;
    markGraph();
    markTable();
  }
  function goTo(position) {
    if (!matches.length) return;
    current = (position + matches.length) % matches.length;
    byId("matches").value = `${current + 1} of ${matches.length}`;
    chooseAndReveal(matches[current]);
  }
  input.addEventListener("input", update);
  onKeys(input, { Enter: () => goTo(current + 1), "Shift+Enter": () => goTo(Math.max(current, 0) - 1) });
  input.addEventListener("keydown", (event) => {
    if (event.key === "/" || (event.key === "Escape" && input.value)) event.stopPropagation();
    if (event.key !== "Escape" || !input.value) return;
    input.value = "";
    update();
  });
  onKeys(document, { "/": () => (input.focus(), input.select()) });
}
