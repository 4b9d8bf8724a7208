// Keeps what is typed into a form as a draft, so that it survives a reload, another page and an ended sign-in.

import { same } from "../lib/comparing.js";
import { h } from "../lib/dom.js";
import { storedDraft } from "../lib/drafts.js";

const CONTROLS = "input:not([type=file], [type=password], [readonly]), select, textarea, [data-control]";

/**
 * Makes `node` count as one control, whose `value` is any JSON. This suits a part of a form whose fields come and go.
 * If its value changes other than through one of its fields, it must call `announceChange`.
 */
export function compositeControl(node, name, { get, set }) {
  node.dataset.control = name;
  return Object.defineProperty(node, "value", { get, set });
}

export function announceChange(control) {
  control.dispatchEvent(new Event("input", { bubbles: true }));
}

/** Returns the values of the controls in `root`, by name or else by label. Passwords and files are left out. */
export function valuesOf(root) {
  const value = (control) => (control.type === "checkbox" ? control.checked : control.value);
  return Object.fromEntries(controlsOf(root).map(([name, control]) => [name, value(control)]));
}

/** Sets the controls in `root` to values from `valuesOf`, and tells their listeners, as typing would. */
export function setValues(root, values) {
  for (const [name, control] of controlsOf(root)) {
    const property = control.type === "checkbox" ? "checked" : "value";
    if (!Object.hasOwn(values, name) || same(control[property], values[name])) continue;
    // A choice that has gone is still shown, because falling back to another could send what the user never chose.
    if (control.options && ![...control.options].some((option) => option.value === values[name]))
      control.add(new Option(`${values[name]} (no longer available)`, values[name]));
    control[property] = values[name];
    announceChange(control);
    control.dispatchEvent(new Event("change", { bubbles: true }));
  }
}

/**
 * Restores the draft of this name into `root`, and keeps it up to date. A draft holds only the fields that were edited.
 *
 * Returns an object with:
 * - `notice`, an element that says that a draft was restored, and offers to discard it.
 * - `edits()`, the values of the edited fields.
 * - `follow(values)`, to call when the server's values may have changed. The fields that were not edited take them.
 * - `sent(values, {reset})`, to call once these `valuesOf(root)` are accepted. `reset` also empties their fields.
 */
export function keepDraft(name, root) {
  const stored = storedDraft(name);
  const restored = stored.read();
  let unedited = valuesOf(root);
  const differences = (values) =>
    Object.fromEntries(Object.entries(valuesOf(root)).filter(([key, value]) => !same(value, values[key])));
  const edits = () => differences(unedited);
  const save = () => stored.write(Object.keys(edits()).length ? edits() : null);

  function sent(values, { reset = false } = {}) {
    if (reset)
      setValues(root, { ...unedited, ...differences(values) }); // what was typed meanwhile stays
    else unedited = values;
    notice.hidden = true;
    save();
  }

  function follow(values) {
    if (same(unedited, { ...unedited, ...values })) return;
    const edited = edits();
    unedited = { ...unedited, ...values };
    setValues(root, { ...values, ...edited });
    save();
  }

  const onclick = () => confirm("Discard what you typed?") && sent(valuesOf(root), { reset: true });
  const discard = h("button.link", { type: "button", onclick }, "Discard it");
  const notice = h("p.note", { hidden: !restored }, "This is what you typed earlier. ", discard);
  setValues(root, restored ?? {});
  for (const event of ["input", "change"]) root.addEventListener(event, save);
  return { notice, edits, follow, sent };
}

/** Returns `[name, control]` for each control in `root` that is not part of a composite control. */
function controlsOf(root) {
  const controls = [...root.querySelectorAll(CONTROLS)];
  const composites = controls.filter((control) => control.dataset.control);
  return controls
    .filter((control) => !composites.some((composite) => composite.contains(control.parentNode)))
    .map((control) => [control.dataset.control || control.name || control.ariaLabel, control]);
}
