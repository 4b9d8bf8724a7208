// Editors for graders. A Python grader is edited as source, a multi grader part by part, and any other as JSON.

import { getUpTo } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { field, select } from "../components/forms.js";

const TEMPLATES = {
  python: {
    type: "python",
    source: `def grade(sample, item):
    """sample["output_text"] is the answer, and item is its row of the dataset."""
    return float(sample["output_text"].strip() == str(item["answer"]))
`,
  },
  tool_calls: { type: "tool_calls", reference: "{{ item.reference }}" },
  math: { type: "math", reference: "{{ item.answer }}" },
  python_tests: { type: "python_tests", tests: "{{ item.tests }}" },
  environment: { type: "environment" },
  json: { type: "json_match", reference: "{{ item.answer }}" },
};

/** Returns an editor element, whose `read()` gives the grader with the user's edits. */
export function graderEditor(grader, label = "Grader") {
  if (grader.type === "python") return pythonEditor(grader, label);
  if (grader.type !== "multi") return jsonBox(label, grader);
  const { graders, ...combination } = grader;
  const parts = Object.entries(graders).map(([key, part]) => [key, graderEditor(part, `Part: ${key}`)]);
  const combinationBox = jsonBox("How the parts combine", combination);
  const read = () => ({
    graders: Object.fromEntries(parts.map(([key, part]) => [key, part.read()])),
    ...combinationBox.read(),
  });
  const collapsible = (box, index) => h("details.part", { open: !index }, h("summary", box.control.ariaLabel), box);
  return Object.assign(h("div", [...parts.map(([, part]) => part), combinationBox].map(collapsible)), { read });
}

/** Returns an element for choosing a saved grader or writing a new one. Its `read()` gives the grader, or null. */
export async function graderChooser(label, { optional = false, hint } = {}) {
  const saved = (await getUpTo(1000, "/graders")).data.map(({ name, version }) => [
    `saved:${name}`,
    `${name}, version ${version}`,
  ]);
  const editors = Object.entries(TEMPLATES).map(([kind, template]) => [
    kind,
    graderEditor(template, `${label}'s definition`),
  ]);
  const editor = () => editors.find(([kind]) => kind === choice.value)?.[1];
  const options = [
    ...(optional ? [["", "None"]] : []),
    ["python", "New, in Python"],
    ["tool_calls", "New, comparing tool calls with a reference"],
    ["math", "New, checking a maths answer"],
    ["python_tests", "New, running Python against tests"],
    ["environment", "The environment's reward"],
    ["json", "New, of any type, as JSON"],
    ...saved,
  ];
  const choice = select(options, { onchange: () => fill(editorBox, editor()) });
  const editorBox = h("div", editor());
  const read = () =>
    editor()?.read() ?? (choice.value ? { type: "saved", name: choice.value.replace("saved:", "") } : null);
  return Object.assign(h("div", field(label, choice, hint), editorBox), { read });
}

function pythonEditor(grader, label) {
  const box = textBox(label, grader.source);
  const initialText = box.control.value; // differs from the source if the <textarea> changed its line endings
  const source = () => (box.control.value === initialText ? grader.source : box.control.value);
  const { functions, weights = null } = grader;
  const functionsBox =
    functions && jsonBox(`${label}: the functions that count, and their weights`, { functions, weights });
  const read = () => ({ ...grader, source: source(), ...functionsBox?.read() });
  return Object.assign(h("div", box, functionsBox), { read, control: box.control });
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
