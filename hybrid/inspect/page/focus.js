// The keyboard. A graph, a table or a chart is one stop for Tab, and the arrow keys move among its parts.

// `actions` are by key, as in "End" or "Shift+ArrowUp", and get the element that has the focus.
function onKeys(element, actions) {
  element.addEventListener("keydown", (event) => {
    const name = event.shiftKey && event.key.length > 1 ? `Shift+${event.key}` : event.key;
    if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, name)) return;
    event.preventDefault();
    actions[name](event.target);
  });
}

function walkByKeys(container, selector, activate, backwards = ["ArrowUp", "ArrowLeft"], forwards = ["ArrowDown", "ArrowRight"]) {
  const step = (count) => (element) => {
    const parts = [...container.querySelectorAll(selector)];
    const next = parts[clamp(parts.indexOf(element) + count, 0, parts.length - 1)];
    next?.focus({ preventScroll: next instanceof SVGElement });
  };
  const enter = (element) => element.matches(selector) && activate(element); // a click can leave the focus on the container
  onKeys(container, {
    ...Object.fromEntries([...backwards.map((key) => [key, step(-1)]), ...forwards.map((key) => [key, step(1)])]),
    PageUp: step(-10), PageDown: step(10), Home: step(-Infinity), End: step(Infinity), Enter: enter, " ": enter,
  });
  container.addEventListener("focusin", ({ target }) => target.matches(selector) && setTabStop(container, target));
}

function setTabStop(container, element) {
  container.querySelector('[tabindex="0"]')?.setAttribute("tabindex", -1);
  element?.setAttribute("tabindex", 0);
}

// Marks the parts that pass the test, and no others. Tab then leads to the first, unless the focus is inside already.
function markChosen(container, selector, test) {
  const parts = [...container.querySelectorAll(selector)];
  for (const part of parts) {
    part.setAttribute("aria-selected", part.classList.toggle("chosen", test(part)));
  }
  const reachable = parts.filter((part) => !part.hidden);
  const stop = reachable.find((part) => part === document.activeElement) ?? reachable.find(test) ?? reachable[0];
  setTabStop(container, stop);
}

// Replaces the content. The focus goes to the new part with the same `data-id`, or else to what can take it around them.
function redraw(container, ...children) {
  const focused = container.contains(document.activeElement) ? document.activeElement : null;
  replaceContent(container, children);
  if (!focused || focused.isConnected) return;
  const heir = [...container.querySelectorAll("[data-id]")].find((part) => part.dataset.id === focused.dataset.id);
  (heir ?? container.closest("[tabindex]"))?.focus({ preventScroll: true });
}
