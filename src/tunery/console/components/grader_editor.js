// Edits a grader: Python as its source, each part of a combination apart, and any other as JSON.

import { getUpTo } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { field, select } from "./forms.js";

const STARTERS = {
  python: {
    type: "python",
    source: `def grade(sample, item):
    """sample["output_text"] is the answer, and item is its row of the dataset."""
    return float(sample["output_text"].strip() == str(item["answer"]))
`,
  },
  json: { type: "json_match", reference: "{{ item.answer }}" },
};

/** An element whose `read` gives the grader as it now stands. */
export function graderEditor(grader, label = "Grader") {
  if (grader.type === "python") return pythonEditor(grader, label);
  if (grader.type !== "multi") return jsonBox(label, grader);
  const { graders, ...combination } = grader;
  const parts = Object.entries(graders).map(([key, part]) => [key, graderEditor(part, `Part: ${key}`)]);
  const whole = jsonBox("How the parts combine", combination);
  const read = () => ({ graders: Object.fromEntries(parts.map(([key, part]) => [key, part.read()])), ...whole.read() });
  const folded = (box, at) => h("details.part", { open: !at }, h("summary", box.control.ariaLabel), box);
  return Object.assign(h("div", [...parts.map(([, part]) => part), whole].map(folded)), { read });
}

/** Offers the saved graders, and new ones. Its `read` gives null if none is chosen. */
export async function graderChooser(label, { optional = false, hint } = {}) {
  const saved = (await getUpTo(1000, "/graders")).data.map(({ name, version }) => [
    `saved:${name}`,
    `${name}, version ${version}`,
  ]);
  const editors = Object.entries(STARTERS).map(([kind, starter]) => [
    kind,
    graderEditor(starter, `${label}'s definition`),
  ]);
  const editor = () => editors.find(([kind]) => kind === choice.value)?.[1];
  const options = [
    ...(optional ? [["", "None"]] : []),
    ["python", "New, in Python"],
    ["json", "New, of any type, as JSON"],
    ...saved,
  ];
  const choice = select(options, { onchange: () => fill(place, editor()) });
  const place = h("div", editor());
  const read = () =>
    editor()?.read() ?? (choice.value ? { type: "saved", name: choice.value.replace("saved:", "") } : null);
  return Object.assign(h("div", field(label, choice, hint), place), { read });
}

function pythonEditor(grader, label) {
  const box = textBox(label, grader.source);
  const given = box.control.value; // a text box changes line endings
  const source = () => (box.control.value === given ? grader.source : box.control.value);
  const { functions, weights = null } = grader;
  const chosen = functions && jsonBox(`${label}: the functions that count, and their weights`, { functions, weights });
  const read = () => ({ ...grader, source: source(), ...chosen?.read() });
  return Object.assign(h("div", box, chosen), { read, control: box.control });
}

function textBox(label, text) {
  const rows = Math.min(Math.max(text.split("\n").length + 1, 6), 22);
  return field(
    label,
    h("textarea.source", { rows, spellcheck: "false", autocapitalize: "off", wrap: "off", value: text }),
  );
}

function jsonBox(label, value) {
  const box = textBox(label, JSON.stringify(value, null, 2));
  const read = () => {
    try {
      return JSON.parse(box.control.value);
    } catch (error) {
      throw new Error(`${label}: this is not valid JSON. ${error.message}`);
    }
  };
  return Object.assign(box, { read });
}
