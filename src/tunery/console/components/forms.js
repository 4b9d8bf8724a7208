// Buttons, forms and fields. What fails is said beside them, and nothing typed is lost.

import { h } from "../lib/dom.js";

/** A button. `question` is asked first, for what costs money or cannot be undone. */
export function action(label, work, { question, kind = "plain", ...attributes } = {}) {
  const onclick = () => !button.ariaBusy && (!question || confirm(question)) && attempt(button, work);
  const button = h(`button.${kind}`, { type: "button", onclick, ...attributes }, label);
  return button;
}

/** `work` gets the values by their fields' names. */
export function form(label, work, ...children) {
  const button = h("button.primary", label);
  const onsubmit = (event) => {
    event.preventDefault();
    if (!button.ariaBusy) attempt(button, () => work(Object.fromEntries(new FormData(node)), node));
  };
  const node = h("form", { onsubmit }, children, h("div.buttons", button));
  return node;
}

/** Does the work, and shows its failure at the end of the part of the page that `control` is in. */
export async function attempt(control, work) {
  const scope = control.closest("article, form, section, main");
  scope.querySelector(":scope > .problem")?.remove();
  control.ariaBusy = "true"; // a disabled control would lose the keyboard's place
  try {
    await work();
  } catch (error) {
    scope.appendChild(problem(error)).scrollIntoView({ block: "nearest" });
  } finally {
    control.ariaBusy = null;
  }
}

export function problem(error) {
  return h("p.problem", { role: "alert" }, error.message);
}

export function fields(...children) {
  return h("div.fields", children);
}

export function field(label, control, hint) {
  control.setAttribute("aria-label", label);
  return h("label.field", h("span", label), control, hint && h("small", hint));
}

export function input(label, name, attributes = {}, hint) {
  return field(label, h("input", { name, autocomplete: "off", ...attributes }), hint);
}

export function dollars(label, name, attributes = {}, hint) {
  return input(label, name, { type: "number", min: 0, step: "any", ...attributes }, hint);
}

/** An option is a value, or a value and its label. */
export function select(options, attributes = {}) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return h(
    "select",
    attributes,
    pairs.map(([value, label]) => h("option", { value }, label)),
  );
}

export function checkbox(label, attributes) {
  return h("label.check", h("input", { type: "checkbox", ...attributes }), label);
}
