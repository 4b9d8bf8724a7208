// Picks a grader's or an environment's folder in the browser, and uploads it.

import { fill, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { announceChange, compositeControl } from "../components/form_drafts.js";
import { field } from "../components/forms.js";
import { FieldError, clearErrors, showError } from "../components/problems.js";
import { note } from "../components/widgets.js";
import { folderName, uploadFolder } from "./folder_upload.js";

/**
 * Returns a composite control named by its label. `main` is the folder's entry point: grader.py or environment.py.
 *
 * - `read()` gives `{type: "python", name, source, bundle}`, or throws a FieldError until a folder has been accepted.
 * - `choose(definition)` sets it from a Python grader or environment as the API returns it.
 */
export function folderChooser(label, { main = "grader.py", param = "grader" } = {}) {
  const picker = h("input", { type: "file", webkitdirectory: true, "data-param": param, onchange: pick });
  const hint = `It needs a ${main}, and may have modules, data and a requirements.txt. Hidden files are not sent.`;
  const summary = h("div", { "aria-live": "polite" });
  const node = h("div", field(label, picker, hint), summary);
  let state = {}; // the `folder`'s name, with a `problem` or with what `uploadFolder` returned
  let upload = null; // the upload in progress

  function set(value, started = null) {
    state = value ?? {};
    upload = started;
    picker.ariaBusy = upload && "true";
    clearErrors(node);
    if (upload) fill(summary, note(`Uploading ${state.folder}, and installing any requirements…`));
    else fill(summary, state.definition && describe(state, main));
    if (state.problem && !upload) showError(new FieldError(picker, state.problem), node);
  }

  async function pick() {
    const picked = [...picker.files];
    picker.value = ""; // otherwise choosing the same folder again, after fixing it, fires no event
    const folder = folderName(picked);
    const mine = uploadFolder(picked, main).catch((error) => ({
      problem: error.message.replace(/^source: String should/, `${main} must`).replace(/^file: /, ""),
    }));
    set({ folder, problem: `the upload of ${folder} did not finish. Choose it again.` }, mine);
    announceChange(node);
    const result = await mine;
    if (upload !== mine) return;
    set({ folder, ...result });
    if (node.isConnected) announceChange(node); // a page that has been left must not write over a newer draft
  }

  function read() {
    if (upload) throw new FieldError(picker, `wait until ${state.folder} has been uploaded.`);
    if (!state.definition) throw new FieldError(picker, state.problem ?? "choose a folder.");
    return state.definition;
  }

  function choose({ type, name, source, bundle, functions, weights }) {
    set({ folder: name, definition: { type, name, source, bundle, functions, weights } });
    announceChange(node);
  }

  return Object.assign(compositeControl(node, label, { get: () => state, set }), { read, choose });
}

function describe({ folder, definition, sent, leftOut }, main) {
  const counts = sent && `: ${plural(sent, "file")}${leftOut ? `, with ${leftOut} more left out` : ""}`;
  return [
    h("p.notice.good", "Uploaded ", h("b", folder), counts, "."),
    definition.functions && note(`Its reward functions are ${definition.functions.join(", ")}.`),
    h("details", h("summary", `Show ${main}`), h("pre.listing", { tabindex: 0 }, definition.source)),
  ];
}
