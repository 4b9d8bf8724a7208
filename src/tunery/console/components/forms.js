// Buttons, forms and fields. An error is shown beside the control that caused it, and nothing typed is lost.

import { h } from "../lib/dom.js";
import { refreshPage } from "../lib/refresh.js";
import { keepDraft, valuesOf } from "./form_drafts.js";
import { clearErrors, showError } from "./problems.js";

class Declined extends Error {}

/** Asks the user to confirm. If they do not, the task of the button or form that asked ends quietly. */
export function confirmOrStop(question) {
  if (!confirm(question)) throw new Declined();
}

/** Returns a button that runs `task`. Give a `question` to confirm first, if the task costs money or is final. */
export function actionButton(label, task, { question, kind = "plain", ...attributes } = {}) {
  const onclick = () => !button.ariaBusy && (!question || confirm(question)) && runAndShowError(button, task);
  const button = h(`button.${kind}`, { type: "button", onclick, ...attributes }, label);
  return button;
}

/**
 * Returns a form whose `button` runs `task`, with the values by field name and with those of the edited fields alone.
 * What is typed is kept under the name `draft` until `task` succeeds. Then `reset` empties the form.
 * The form's `draft` is what `keepDraft` returned.
 */
export function form({ button: label, draft: draftName, reset }, task, ...children) {
  const button = h("button.primary", label);
  const submit = async () => {
    const values = valuesOf(node);
    await task(Object.fromEntries(new FormData(node)), draft?.edits());
    draft?.sent(values, { reset });
  };
  const onsubmit = (event) => {
    event.preventDefault();
    if (!button.ariaBusy) runAndShowError(button, submit);
  };
  const node = h("form", { onsubmit }, children, h("div.buttons", button));
  const draft = draftName && keepDraft(draftName, node);
  if (draft) node.prepend(draft.notice);
  return Object.assign(node, { draft });
}

/**
 * Runs `task`, in place of the errors of the page's earlier actions. If it throws, shows the error at its field, or
 * else at the end of the part of the page that `control` is in. A <form> or a `[data-form]` bounds the search for fields.
 */
export async function runAndShowError(control, task) {
  const scope = control.closest("article, form, section, main") ?? control.parentNode;
  const wholeForm = control.closest("form, [data-form]") ?? scope;
  const page = control.closest("main"); // null while a page is being built
  clearErrors(page ?? scope);
  control.ariaBusy = "true"; // disabling the control would take the keyboard focus from it
  try {
    await task();
  } catch (error) {
    if (error instanceof Declined) return;
    if ([404, 409].includes(error.status)) await refreshPage(); // the action was refused because the page was stale
    showError(error, scope.isConnected || !page ? scope : page, wholeForm);
  } finally {
    control.ariaBusy = null;
  }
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
  return h("label.check", h("input", { type: "checkbox", "aria-label": label, ...attributes }), label);
}
