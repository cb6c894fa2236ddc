"use strict";

// Helpers for all parts of the page. Text only ever enters it as text nodes.

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
// Math.max(...numbers) overflows the stack on long lists.
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const byId = (id) => document.getElementById(id);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child !== null && child !== "") element.append(child);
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

function percent(share, digits = 0) {
  const text = (100 * share).toFixed(digits);
  return share > 0 && !Number(text) ? `<${10 ** -digits}%` : `${text}%`;
}

const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const shapeText = ({ shape }) => shape.join("×") || "scalar";
const typeText = (value) => `${value.dtype} ${shapeText(value)}`;
const lastParts = (path, count) => path.split(/\.(?!\d+(?:\.|$))/).slice(-count).join(".");
const billions = (rate) => (rate / 1e9).toFixed(rate < 1e9 ? 2 : 1);
const figures = (pairs) => pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value)));
const muted = (...parts) => html("div", { class: "muted" }, ...parts);
const rowsOf = (rows) => html("table", {}, rows.map((cells) => html("tr", {}, cells.map((cell) => html("td", {}, cell)))));
// A long name breaks between its parts.
const breakable = (name, breaks = /(?<=[./])/) => name.split(breaks).flatMap((part) => [part, html("wbr", {})]);
