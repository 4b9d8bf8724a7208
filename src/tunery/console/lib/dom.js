// Builds elements. A string only ever becomes a text node, so a user's text is never read as markup.

const FOCUSABLE = "a[href], button, input, select, textarea, summary";

/** Creates an element. `spec` is a tag and its classes, as in "p.note". Attributes may come before the children. */
export function h(spec, ...rest) {
  return build((tag) => document.createElement(tag), spec, rest);
}

export function svg(spec, ...rest) {
  return build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), spec, rest);
}

/** Replaces a node's children. Keyboard focus and open <details> carry over to the elements in the same positions. */
export function fill(node, ...children) {
  const focused = [...node.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  const wasOpen = [...node.querySelectorAll("details")].map((details) => details.open);
  node.replaceChildren(...flattenChildren(children));
  node.querySelectorAll("details").forEach((details, index) => (details.open ||= wasOpen[index]));
  node.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
  return node;
}

/** Returns a function that redraws `node` only when its data has changed, so that polling does not disturb the page. */
export function redrawOnChange(node, draw) {
  let drawnJson;
  return (data) => {
    const json = JSON.stringify(data);
    if (json === drawnJson) return;
    drawnJson = json;
    fill(node, draw(data));
  };
}

/** Has the browser save a Blob as a file of this name. */
export function saveAs(name, blob) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}

function build(create, spec, rest) {
  const [tag, ...classes] = spec.split(".");
  const node = create(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) node.classList.add(...classes);
  node.append(...flattenChildren(rest));
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (typeof value === "function") node.addEventListener(name.replace(/^on/, ""), value);
    else if (name === "value") node.value = value;
    else node.setAttribute(name, value === true ? "" : value);
  }
  return node;
}

function flattenChildren(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}
