// Editors for graders. A Python grader is edited as source, a multi grader part by part, and any other as JSON.

import { h } from "../lib/dom.js";
import { compositeControl } from "../components/form_drafts.js";
import { field } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { note } from "../components/widgets.js";

/**
 * Returns an editor, whose `read()` gives the grader with the user's edits, or throws a FieldError.
 *
 * It is a composite control named by its label. Its `value` holds each box's text as typed, even if that is not JSON.
 * The server's errors about the API parameter `param` stand under its boxes.
 */
export function graderEditor(grader, label = "Grader", { param = "grader" } = {}) {
  if (grader.type === "python") return pythonEditor(grader, label, param);
  if (grader.type === "multi") return multiEditor(grader, label, param);
  const json = jsonBox(label, grader, param);
  return editorOf(label, { json }, json, json.read);
}

/** Returns a composite control that shows `content`. `boxes` names the text boxes and the editors that are in it. */
function editorOf(label, boxes, content, read) {
  const controls = Object.entries(boxes)
    .filter(([, box]) => box)
    .map(([key, box]) => [key, box.dataset.control ? box : box.control]);
  const get = () => Object.fromEntries(controls.map(([key, control]) => [key, control.value]));
  const set = (value) => {
    for (const [key, control] of controls) if (value?.[key] != null) control.value = value[key];
  };
  const node = compositeControl(h("div", content), label, { get, set });
  return Object.assign(node, { read, control: node.querySelector("textarea") });
}

function pythonEditor(grader, label, param) {
  const box = textBox(label, grader.source, `${param} ${below(param, "source")}`);
  const initialText = box.control.value; // differs from the source if the <textarea> changed its line endings
  const source = () => (box.control.value === initialText ? grader.source : box.control.value);
  const { functions, weights = null } = grader;
  const functionsBox =
    functions &&
    jsonBox(
      `${label}: the functions that count, and their weights`,
      { functions, weights },
      `${below(param, "functions")} ${below(param, "weights")}`,
    );
  const folderNote = grader.bundle && note("This code also uses the other files of its uploaded folder.");
  const read = () => ({ ...grader, source: source(), ...functionsBox?.read() });
  return editorOf(label, { source: box, functions: functionsBox }, [box, folderNote, functionsBox], read);
}

function multiEditor({ graders, ...combination }, label, param) {
  const parts = Object.entries(graders).map(([key, part]) => [
    key,
    graderEditor(part, `Part: ${key}`, { param: below(param, `graders.${key.replaceAll(" ", "_")}`) }),
  ]);
  const combinationBox = jsonBox("How the parts combine", combination, param);
  const read = () => ({
    graders: Object.fromEntries(parts.map(([key, part]) => [key, part.read()])),
    ...combinationBox.read(),
  });
  const boxes = {
    ...Object.fromEntries(parts.map(([key, part]) => [`part ${key}`, part])),
    combination: combinationBox,
  };
  const collapsible = (box, index) => h("details.part", { open: !index }, h("summary", box.control.ariaLabel), box);
  return editorOf(label, boxes, Object.values(boxes).map(collapsible), read);
}

/** Returns the API parameters for the field `name` of each of `params`, which are separated by spaces. */
function below(params, name) {
  return params.replace(/\S+/g, (param) => `${param}.${name}`);
}

function textBox(label, text, param) {
  const rows = Math.min(Math.max(text.split("\n").length + 1, 6), 22);
  const attributes = { rows, spellcheck: "false", autocapitalize: "off", wrap: "off", "data-param": param };
  return field(label, h("textarea.source", { ...attributes, value: text }));
}

function jsonBox(label, value, param) {
  const box = textBox(label, JSON.stringify(value, null, 2), param);
  return Object.assign(box, { read: () => readJsonObject(box.control) });
}

/** Returns the JSON object that is typed in `control`, or throws a FieldError. */
export function readJsonObject(control) {
  let value;
  try {
    value = JSON.parse(control.value);
  } catch (error) {
    throw new FieldError(control, `this is not valid JSON. ${error.message}`);
  }
  if (!value || typeof value !== "object" || Array.isArray(value))
    throw new FieldError(control, "write a JSON object, with its fields between { and }.");
  return value;
}
