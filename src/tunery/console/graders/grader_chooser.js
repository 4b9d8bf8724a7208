// Chooses a grader: a saved one, a new one that is written here, or a folder.

import { getUpTo } from "../lib/api.js";
import { same, sameToServer } from "../lib/comparing.js";
import { fill, h } from "../lib/dom.js";
import { announceChange, compositeControl } from "../components/form_drafts.js";
import { field, select } from "../components/forms.js";
import { clearErrors } from "../components/problems.js";
import { folderChooser } from "./folder_chooser.js";
import { graderEditor } from "./grader_editor.js";
import { savedOrigin } from "./grader_view.js";

const PYTHON = `def grade(sample, item):
    """sample["output_text"] is the answer, and item is its row of the dataset."""
    return float(sample["output_text"].strip() == str(item["answer"]))
`;
// Each kind of new grader has its label in the menu, and the definition that its editor starts with.
const TEMPLATES = {
  python: ["New, in Python", { type: "python", source: PYTHON }],
  tool_calls: ["New, comparing tool calls with a reference", { type: "tool_calls", reference: "{{ item.reference }}" }],
  math: ["New, checking a maths answer", { type: "math", reference: "{{ item.answer }}" }],
  python_tests: ["New, running Python against tests", { type: "python_tests", tests: "{{ item.tests }}" }],
  environment: ["The environment's reward", { type: "environment" }],
  json: ["New, of any type, as JSON", { type: "json_match", reference: "{{ item.answer }}" }],
};

/**
 * Returns a composite control named by its label. `param` is its API parameter, or several with spaces between them.
 *
 * - `read()` gives the grader or null, or throws a FieldError. A saved grader has the version that the menu shows.
 * - `choose(grader)` sets it from a grader as the API returns it, from a saved one's "NAME" or "NAME@2", or to null.
 *
 * `start` is a grader to offer as the first choice, for editing. With `offerSaved: false` the menu has no saved graders.
 */
export async function graderChooser(label, options = {}) {
  const { optional = false, hint, param = "grader", start, offerSaved = true } = options;
  const saved = offerSaved ? (await getUpTo(1000, "/graders")).data : [];
  const editorFor = (grader) => graderEditor(grader, `${label}'s definition`, { param });
  const editors = Object.fromEntries(Object.entries(TEMPLATES).map(([kind, [, grader]]) => [kind, editorFor(grader)]));
  editors.folder = folderChooser(`${label}'s folder`, { param });
  const blank = Object.fromEntries(Object.entries(editors).map(([kind, editor]) => [kind, editor.value]));
  const menu = select(
    [
      ...(optional ? [["", "None"]] : []),
      ...Object.entries(TEMPLATES).map(([kind, [text]]) => [kind, text]),
      ["folder", "A folder, with a grader.py"],
      ...saved.map(({ name, version }) => [`saved:${name}`, `${name}, version ${version}`]),
    ],
    { onchange: showEditor },
  );
  const editorBox = h("div");
  const node = h("div", field(label, menu, hint), editorBox);
  const latestOf = (name) => saved.find((each) => each.name === name);
  let given = null; // the grader that the choice "given" starts from

  function showEditor() {
    const editor = editors[menu.value];
    if (editor) delete menu.dataset.param;
    else menu.dataset.param = param;
    clearErrors(node);
    fill(editorBox, editor);
  }

  function setGiven(grader) {
    given = grader;
    menu.querySelector("[value=given]")?.remove();
    delete editors.given;
    if (!grader) return;
    editors.given = editorFor(grader);
    blank.given = editors.given.value;
    const { name, version } = savedOrigin(grader) ?? {};
    const text = name ? `Starting from ${name}, version ${version}` : "Starting from the earlier grader";
    menu.add(new Option(text, "given"), optional ? 1 : 0);
  }

  /** Returns the menu's value for a saved grader, after adding an option if it is not a listed grader's latest version. */
  function savedOption({ name, version }) {
    const latest = latestOf(name)?.version;
    if (latest && (version ?? latest) === latest) return `saved:${name}`;
    const value = `saved:${name}@${version ?? ""}`;
    const remark = latest ? `the latest is ${latest}` : "no longer available";
    if (![...menu.options].some((option) => option.value === value))
      menu.add(new Option(`${name}${version ? `, version ${version}` : ""} (${remark})`, value));
    return value;
  }

  function chosenSaved() {
    if (!menu.value.startsWith("saved:")) return null;
    const { name, version } = parseSaved(menu.value.replace("saved:", ""));
    return { type: "saved", name, version: version ?? latestOf(name)?.version };
  }

  const isEdited = (kind) => !same(editors[kind].value, blank[kind]);

  function get() {
    const edited = Object.keys(editors).filter(isEdited).sort();
    const typed = Object.fromEntries(edited.map((kind) => [kind, editors[kind].value]));
    return { choice: chosenSaved() ?? menu.value, given, typed };
  }

  function set({ choice, given: grader = null, typed = {} }) {
    setGiven(grader);
    for (const [kind, editor] of Object.entries(editors)) editor.value = typed[kind] ?? blank[kind];
    menu.value = choice.name ? savedOption(choice) : choice;
    showEditor();
  }

  function read() {
    const grader = editors[menu.value]?.read() ?? chosenSaved();
    // An edited copy must not pass for the saved version that it started from.
    const origin = menu.value === "given" && isEdited("given") && savedOrigin(grader);
    return origin ? { ...grader, name: `${origin.name} (edited)` } : grader;
  }

  function choose(grader) {
    const listed =
      grader && saved.find((each) => each.grader.name === grader.name && sameToServer(each.grader, grader));
    if (!grader) menu.value = optional ? "" : "python";
    else if (typeof grader === "string") menu.value = savedOption(parseSaved(grader));
    else if (listed || grader.type === "saved") menu.value = savedOption(listed ?? grader);
    else {
      setGiven(grader);
      menu.value = "given";
    }
    showEditor();
    announceChange(node);
  }

  if (start) choose(start);
  else showEditor();
  return Object.assign(compositeControl(node, label, { get, set }), { read, choose });
}

/** A handler for `catch` that puts an error about something that the grader names under the grader's field. */
export function blameGrader(error) {
  if (["model", "endpoint", "url", "environment"].includes(error.param)) error.param = "grader";
  throw error;
}

function parseSaved(text) {
  const [name, version] = text.split("@");
  return { name, version: Number(version) || undefined };
}
