// The report's data. An item is something that can be chosen: a box of the graph, or a buffer.

const content = JSON.parse(byId("content").textContent);
const { boxes, buffers, kernels, summary } = content;
const totalSeconds = sum(kernels.map((kernel) => kernel.seconds));

boxes.forEach((box, id) => Object.assign(box, { id, box, open: id === 0, children: box.children?.map((n) => boxes[n]) }));
for (const box of boxes.toReversed()) {
  box.children?.forEach((child) => (child.parent = box));
  if (box.kind === "kernel") kernels[box.kernel].box = box;
  box.kernels = box.kind === "kernel" ? [kernels[box.kernel]] : (box.children ?? []).flatMap((child) => child.kernels);
  box.seconds = sum(box.kernels.map((kernel) => kernel.seconds));
}
buffers.forEach((buffer, id) => {
  const kernel = buffer.writers[0] ?? buffer.first;
  Object.assign(buffer, { id, kind: "buffer", kernel, box: kernels[kernel].box });
});

const items = [...boxes.slice(1), ...buffers];
const itemsByAddress = new Map();
for (const namesakes of Map.groupBy(items, plainAddress).values()) {
  namesakes.forEach((item, count) => {
    item.title = titleOf(item);
    item.address = plainAddress(item) + (count ? `&number=${count + 1}` : "");
    itemsByAddress.set(item.address, item);
  });
}

function titleOf({ kind, label, kernel, module }) {
  return { kernel: `Kernel ${kernel}: ${label}`, buffer: `Buffer ${label}`, module }[kind] ?? label;
}

// For the URL, as in `kernel=7` or `module=encoder.layer.3`.
function plainAddress(item) {
  const { kind, label, kernel, module } = item;
  const fields = { kernel: { kernel }, op: { kernel, operation: label }, module: { module } }[kind] ?? { [kind]: label };
  return `${new URLSearchParams(fields)}`;
}

function ancestors(box) {
  return box.parent ? [box.parent, ...ancestors(box.parent)] : [];
}

// State comes in as "state.name" and leaves as "next.name".
function roleOf({ kind, label }) {
  const prefix = { input: "state.", output: "next." }[kind];
  return prefix && label.startsWith(prefix) && Object.hasOwn(summary.state, label.slice(prefix.length)) ? "state" : kind;
}

const link = (item, text) => html("button", { class: "link", "data-id": item.address, onclick: () => chooseAndReveal(item) }, text);
const kernelLink = (kernel) => link(kernel.box, `${kernel.kernel} ${kernel.name}`);
