// Buttons, forms and fields. An error is shown beside the control that caused it, and nothing typed is lost.

import { h } from "../lib/dom.js";

/** Returns a button that runs `task`. Give a `question` to confirm first, if the task costs money or is final. */
export function actionButton(label, task, { question, kind = "plain", ...attributes } = {}) {
  const onclick = () => !button.ariaBusy && (!question || confirm(question)) && runAndShowError(button, task);
  const button = h(`button.${kind}`, { type: "button", onclick, ...attributes }, label);
  return button;
}

/** Returns a form with a submit button. `task` is called with the values by field name, and with the form. */
export function form(label, task, ...children) {
  const button = h("button.primary", label);
  const onsubmit = (event) => {
    event.preventDefault();
    if (!button.ariaBusy) runAndShowError(button, () => task(Object.fromEntries(new FormData(node)), node));
  };
  const node = h("form", { onsubmit }, children, h("div.buttons", button));
  return node;
}

/** Runs `task`. If it throws, shows the error at the end of the part of the page that `control` is in. */
export async function runAndShowError(control, task) {
  const scope = control.closest("article, form, section, main");
  scope.querySelector(":scope > .problem")?.remove();
  control.ariaBusy = "true"; // disabling the control would take the keyboard focus from it
  try {
    await task();
  } catch (error) {
    scope.appendChild(errorMessage(error)).scrollIntoView({ block: "nearest" });
  } finally {
    control.ariaBusy = null;
  }
}

export function errorMessage(error) {
  return h("p.problem", { role: "alert" }, error.message);
}

export function fields(...children) {
  return h("div.fields", children);
}

/** Returns a <label> around `control`. Callers reach the control again through the label's built-in `.control`. */
export function field(label, control, hint) {
  control.setAttribute("aria-label", label);
  return h("label.field", h("span", label), control, hint && h("small", hint));
}

export function input(label, name, attributes = {}, hint) {
  return field(label, h("input", { name, autocomplete: "off", ...attributes }), hint);
}

export function dollarInput(label, name, attributes = {}, hint) {
  return input(label, name, { type: "number", min: 0, step: "any", ...attributes }, hint);
}

/** Returns a menu. Each option is a value, `[value, label]` or `[value, label, attributes]`. Disabled ones go last. */
export function select(options, attributes = {}) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  const isDisabled = ([, , more]) => Boolean(more?.disabled);
  pairs.sort((first, second) => isDisabled(first) - isDisabled(second));
  return h(
    "select",
    attributes,
    pairs.map(([value, label, more]) => h("option", { value, ...more }, label)),
  );
}

export function checkbox(label, attributes) {
  return h("label.check", h("input", { type: "checkbox", ...attributes }), label);
}
