// Chooses a dataset or uploads one, and refuses it until the server has accepted every row.

import { h } from "../lib/dom.js";
import { refreshPage } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { compositeControl } from "../components/form_drafts.js";
import { field } from "../components/forms.js";
import { FieldError, clearErrors } from "../components/problems.js";
import { givenColumns } from "./column_fields.js";
import { fileInspector } from "./file_inspector.js";
import { fileLabel, fileMenu } from "./file_menu.js";
import { FORMATS, uploadFile } from "./file_requests.js";
import { fileProblem } from "./file_wording.js";

const UNSENT = "unsent"; // the menu's value for a file that has not reached the server

/** Waits until no file chooser in `root` is uploading or checking its file. Call it before their `read()`. */
export function filesChecked(root) {
  return Promise.all(choosersIn(root).map((chooser) => chooser.checked()));
}

/**
 * Returns a composite control for choosing a file. `param` is the API's parameter for it, and `supervised()` says
 * whether to read its rows as supervised examples. Pass the page's `signal` too. The control has:
 * - `read()`, which gives the file's id or null. It throws a FieldError if the file is refused or not yet checked.
 * - `checked()`, which waits for any upload or check that is under way, and never throws.
 * - `choose(id)`, which chooses a stored file, or none for null.
 * - `refresh()`, to call when `supervised()` has changed.
 *
 * Its value has the `file`'s id, and the `columns` if the user named them. `unsent` is the name of a file whose upload
 * has not succeeded.
 */
export async function fileChooser(label, { supervised = () => false, optional = false, param, signal } = {}) {
  let chosen = { file: "" };
  let inspected = {}; // the inspector's latest state
  let upload = null; // while there is an unsent file: `{controller, done, problem}`

  // The form hears of a choice from `setValue`, once the chooser's value has it.
  const oninput = (event) => event.stopPropagation();
  const empty = optional ? "None" : "Choose or upload one";
  const menu = await fileMenu(empty, { "data-param": param, onchange: takeFromMenu, oninput }, signal);
  const picker = h("input", { type: "file", onchange: pick });
  const lastingProblem = h("p.problem", { role: "alert" });
  const inspector = fileInspector({
    reading: () => ({ supervised: supervised(), validation: /validation_file\b/.test(param) }),
    onState(state) {
      inspected = state;
      if (state.file) menu.show(state.file.id, fileLabel(state.file));
      clearErrors(menu.parentNode);
      showProblem();
    },
    onCopy: (file) => choose(file.id),
    isShared: () => timesChosen(chosen.file) > 1,
    signal,
  });

  /** Shows the file's problem under the menu, unless an action has just put its own error there. */
  function showProblem() {
    const problem = upload ? upload.problem : inspected.problem;
    lastingProblem.textContent = `${label}: ${problem}`;
    if (problem && !menu.ariaInvalid) menu.after(lastingProblem);
    else lastingProblem.remove();
  }

  function setValue({ columns, ...value }, { useColumns = false } = {}) {
    upload?.controller?.abort();
    chosen = value;
    upload = value.unsent
      ? { problem: `the upload of ${value.unsent} was interrupted. Upload it again, or choose it if it is listed.` }
      : null;
    if (upload) menu.show(UNSENT, `${value.unsent} (not uploaded)`);
    else menu.show(value.file, value.file);
    inspector.inspect(value.file || null, columns, { use: useColumns });
  }

  function choose(id) {
    setValue({ file: id ?? "" });
    return inspector.settled();
  }

  /** Takes the menu's file. A template that no file has yet stays in its field. */
  function takeFromMenu() {
    const unsaved = inspector.unsavedColumns();
    if (menu.value !== UNSENT) setValue({ file: menu.value, columns: unsaved?.template && unsaved });
  }

  function pick() {
    const [content] = picker.files;
    picker.value = ""; // otherwise choosing the same file again, after fixing it, fires no event
    if (!content) return;
    setValue({ file: "", unsent: content.name, columns: columnsFor(content) });
    upload = { controller: new AbortController() };
    menu.show(UNSENT, `${content.name} (uploading…)`);
    showProblem();
    upload.done = store(content, upload);
  }

  /** Returns the columns that an upload starts with: those that no file has yet, or those of the file it mends. */
  function columnsFor(content) {
    const { file, error } = inspected;
    const isMended = file?.columns && (error || file.filename === content.name);
    return inspector.unsavedColumns() ?? (isMended ? givenColumns(file.columns) : null);
  }

  async function store(content, mine) {
    try {
      const file = await uploadFile(content, { signal: mine.controller.signal });
      if (upload !== mine || signal?.aborted) return; // a user who has left may be editing this draft afresh
      setValue({ file: file.id, columns: inspector.typedColumns() }, { useColumns: true });
      refreshPage(); // so that the page's other choosers list the file
    } catch (error) {
      if (upload !== mine) return;
      upload = { problem: `${content.name} was not uploaded. ${fileProblem(error)}` };
      menu.show(UNSENT, `${content.name} (not uploaded)`);
      clearErrors(menu.parentNode);
      showProblem();
    }
  }

  async function checked() {
    do {
      await upload?.done;
      await inspector.checked();
    } while (upload?.done && !signal?.aborted);
  }

  function read() {
    const refusal = upload ? (upload.problem ?? "its file is still being uploaded.") : inspector.refusal();
    if (refusal) throw new FieldError(menu, refusal);
    if (!chosen.file && !optional) throw new FieldError(menu, "choose or upload a file.");
    return chosen.file || null;
  }

  const node = h(
    "section.file-chooser",
    h(
      "div.file-choice",
      h("div", field(label, menu), menu.older),
      may("train") && field(`Upload ${label.toLowerCase()}`, picker, FORMATS),
    ),
    inspector,
  );
  new MutationObserver(showProblem).observe(menu, { attributeFilter: ["aria-invalid"] });
  const value = () => ({ ...chosen, columns: inspector.typedColumns() ?? undefined });
  compositeControl(node, label, { get: value, set: setValue });
  return Object.assign(node, { read, checked, choose, refresh: inspector.recheck });
}

function choosersIn(root) {
  return [...root.querySelectorAll(".file-chooser")];
}

function timesChosen(id) {
  return choosersIn(document).filter((chooser) => chooser.value.file === id).length;
}
