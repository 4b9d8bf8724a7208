// Builds elements. A string only ever becomes a text node.

const FOCUSABLE = "a[href], button, input, select, textarea, summary";

/** `spec` is a tag and its classes, as in "p.note". Attributes may come before the children. */
export function h(spec, ...rest) {
  return build((tag) => document.createElement(tag), spec, rest);
}

export function svg(spec, ...rest) {
  return build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), spec, rest);
}

/** Replaces a node's children. The keyboard's place and what was unfolded carry over to what takes their position. */
export function fill(node, ...children) {
  const focused = [...node.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  const unfolded = [...node.querySelectorAll("details")].map((each) => each.open);
  node.replaceChildren(...present(children));
  node.querySelectorAll("details").forEach((each, at) => (each.open ||= unfolded[at]));
  node.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
  return node;
}

/** A function that redraws `node` when it is given different data, so that a poll disturbs nothing else. */
export function redrawing(node, draw) {
  let drawn;
  return (data) => {
    if (drawn !== (drawn = JSON.stringify(data))) fill(node, draw(data));
  };
}

function build(create, spec, rest) {
  const [tag, ...classes] = spec.split(".");
  const node = create(tag);
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length) node.classList.add(...classes);
  node.append(...present(rest));
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (typeof value === "function") node.addEventListener(name.replace(/^on/, ""), value);
    else if (name === "value") node.value = value;
    else node.setAttribute(name, value === true ? "" : value);
  }
  return node;
}

function present(children) {
  return children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");
}
