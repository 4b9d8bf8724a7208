// Fields that convert between their text and a request's JSON. Each has `read()` and `choose(value)`.

import { h } from "../lib/dom.js";
import { compositeControl } from "../components/form_drafts.js";
import { field, input } from "../components/forms.js";
import { FieldError } from "../components/problems.js";

export function textOf({ control }) {
  return control.value.trim();
}

/** Parses a boolean or a number. Anything else stays text, for the server to accept or to refuse by name. */
export function parseValue(text) {
  if (/^(true|false)$/i.test(text)) return text.toLowerCase() === "true";
  return Number.isFinite(Number(text)) ? Number(text) : text;
}

/** Returns a field whose `read()` gives its text, or undefined if it is empty. */
export function textField(label, param, { hint, placeholder = "None", ...attributes } = {}) {
  const node = input(label, null, { placeholder, "data-param": param, ...attributes }, hint);
  const choose = (value) => (node.control.value = value ?? "");
  return Object.assign(node, { read: () => textOf(node) || undefined, choose });
}

export function numberField(label, param, options) {
  const node = textField(label, param, { inputmode: "decimal", placeholder: "Default", ...options });
  return Object.assign(node, { read: () => (textOf(node) ? parseValue(textOf(node)) : undefined) });
}

export function jsonField(label, param, hint) {
  const box = h("textarea.source", { rows: 3, spellcheck: "false", placeholder: "None", "data-param": param });
  function read() {
    try {
      return box.value.trim() ? JSON.parse(box.value) : undefined;
    } catch (error) {
      throw new FieldError(box, `this is not JSON. ${error.message}`);
    }
  }
  function choose(value) {
    box.value = value == null ? "" : JSON.stringify(value, null, 2);
    box.rows = Math.min(12, Math.max(3, box.value.split("\n").length));
  }
  return Object.assign(field(label, box, hint), { read, choose });
}

/** Returns an unseen control, whose `value` a draft keeps along with the fields. */
export function unseenControl(name, value) {
  return compositeControl(h("span", { hidden: true }), name, { get: () => value, set: (changed) => (value = changed) });
}
