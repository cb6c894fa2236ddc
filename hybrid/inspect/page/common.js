"use strict";

// The report's data, and helpers for all its parts. Text only ever enters the page as text nodes.

const content = JSON.parse(document.getElementById("content").textContent);
const { boxes, kernels, summary } = content;
const totalSeconds = sum(kernels.map((kernel) => kernel.seconds));

boxes.forEach((box, id) => Object.assign(box, { id, open: id === 0, children: box.children?.map((n) => boxes[n]) }));
for (const box of boxes.toReversed()) {
  box.children?.forEach((child) => (child.parent = box));
  if (box.kind === "kernel") kernels[box.kernel].box = box;
  box.kernels = box.kind === "kernel" ? [kernels[box.kernel]] : (box.children ?? []).flatMap((child) => child.kernels);
  box.seconds = sum(box.kernels.map((kernel) => kernel.seconds));
}

function sum(numbers) {
  return numbers.reduce((a, b) => a + b, 0);
}

// Math.max(...numbers) overflows the stack on long lists.
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child !== null && child !== "") element.append(child);
  return element;
}

const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS(byId("graph").namespaceURI, tag), attributes, children);

function replaceContent(element, ...children) {
  element.replaceChildren();
  fill(element, {}, children);
}

function quantity(value, unit = "") {
  const rounded = Number(value.toPrecision(3));
  const scales = [["T", 1e12], ["G", 1e9], ["M", 1e6], ["k", 1e3], ["", 1], ["m", 1e-3], ["µ", 1e-6], ["n", 1e-9]];
  const [prefix, scale] = scales.find(([, each]) => rounded >= each) ?? ["", 1];
  return `${Number((rounded / scale).toPrecision(3))} ${prefix}${unit}`.trim();
}

const percent = (share, digits = 0) => `${(100 * share).toFixed(digits)}%`;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const shapeText = ({ shape }) => shape.join("×") || "scalar";
const typeText = (value) => `${value.dtype} ${shapeText(value)}`;
const lastParts = (path, count) => path.split(/\.(?!\d+(?:\.|$))/).slice(-count).join(".");
const figures = (pairs) => pairs.map(([name, value]) => html("div", {}, html("dd", {}, value), html("dt", {}, name)));

// State comes in as "state.name" and leaves as "next.name".
function roleOf({ kind, label }) {
  const prefix = { input: "state.", output: "next." }[kind];
  return prefix && label.startsWith(prefix) && Object.hasOwn(summary.state, label.slice(prefix.length)) ? "state" : kind;
}

function ancestors(box) {
  return box.parent ? [box.parent, ...ancestors(box.parent)] : [];
}

// Leaves "chosen" on the elements under `root` that pass the test, and on no others.
function markChosen(root, selector, test) {
  for (const element of root.querySelectorAll(selector)) element.classList.toggle("chosen", test(element));
}
