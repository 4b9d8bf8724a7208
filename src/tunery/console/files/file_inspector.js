// Previews a stored file, has the server check all of its rows, and lets the user name its columns.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { latestOnly } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { announceChange } from "../components/form_drafts.js";
import { actionButton } from "../components/forms.js";
import { clearErrors, showError } from "../components/problems.js";
import { datasetRow } from "../components/transcript.js";
import { note } from "../components/widgets.js";
import { columnFields, givenColumns, sameColumns } from "./column_fields.js";
import { fileContent, readFile, uploadFile } from "./file_requests.js";
import { concernsColumns, fileProblem } from "./file_wording.js";

const UNUSED_COLUMNS = "the file is not yet read with the columns below. Use them, or undo the changes.";
const USED = "A job, an evaluation or a schedule has used this file, so it keeps its columns.";
const SHARED = "This file is chosen twice on this page, and its columns would change in both places.";

/**
 * Returns the element, which shows no file at first. Its options are:
 * - `reading()`, which gives `{supervised, validation}`: how a job would read the file.
 * - `onState({file, busy, error, problem})`, called at each change. `problem` is a sentence that follows a label.
 * - `onCopy(file)`, called with a copy that has other columns, and `isShared()`, whether those need a copy.
 */
export function fileInspector({ reading, onState, onCopy, isShared = () => false, signal }) {
  let id = null;
  let state = {};
  let typed = false; // whether the fields hold the user's own columns, which the file's must not replace
  let work = Promise.resolve();
  let saving = Promise.resolve();
  let controller = new AbortController();
  signal?.addEventListener("abort", () => controller.abort());

  const columns = columnFields(() => id && apply());
  columns.addEventListener("input", () => (typed = true));
  const unused = () => Boolean(state.file) && !sameColumns(columns.read(), state.file.columns);
  const problem = () => state.error && fileProblem(state.error, state.file?.columns);
  const copyOffer = h("div");
  const undo = actionButton("Undo the changes", () => inspect(id, null));
  const buttons = h("div.buttons", actionButton("Use these columns", apply), undo);
  const editor = h("fieldset", { disabled: !may("train") }, columns, may("train") && buttons, copyOffer);
  const help = note("Say how to make the prompt, if the file is refused or its preview is not what you want.");
  const details = h("details", { ontoggle: () => offerNames() }, h("summary", "Name the columns"), help, editor);
  const status = h("div", { "aria-live": "polite" });
  const preview = h("div.preview");
  const node = h("div.file-inspector", { oninput: showButtons }, details, status, preview);

  // The check reports any failure that matters, so a failure here only leaves the menus as they were.
  const offerNames = latestOnly(
    async () => details.open && state.file && readFile(id, "columns", {}, controller.signal).catch(() => null),
    (found) => found && columns.offer(found),
  );

  function showButtons() {
    buttons.hidden = !id;
    undo.hidden = !unused();
  }

  function setState(next) {
    state = next;
    const retry = isOutage(state.error) && actionButton("Check again", recheck);
    const verdict = state.rows && note(`Every row can be read: ${plural(state.rows, "row")}.`);
    fill(status, state.busy ? note("Checking every row…") : verdict, retry);
    showButtons();
    onState({ ...state, problem: problem() });
  }

  /** Reads the file afresh. Whatever an earlier reading has yet to report is dropped. */
  function recheck() {
    controller.abort();
    controller = new AbortController();
    const mine = controller.signal;
    for (const part of [preview, copyOffer]) fill(part);
    setState({ busy: Boolean(id) });
    work = !id ? Promise.resolve() : check(mine).catch((error) => mine.aborted || refuse(error));
    return work;
  }

  async function check(signal) {
    await saving;
    signal.throwIfAborted();
    const file = await get(route`/files/${id}`);
    signal.throwIfAborted();
    if (!typed) columns.show(givenColumns(file.columns));
    setState({ file, busy: true });
    if (unused()) details.open = true;
    offerNames();
    const page = await readFile(id, "preview", { supervised: reading().supervised }, signal);
    fill(preview, previewRows(page));
    const { rows } = page.has_more ? await readFile(id, "check", reading(), signal) : { rows: page.data.length };
    setState({ file, rows });
  }

  function refuse(error) {
    if (concernsColumns(error)) details.open = true;
    setState({ file: state.file, error });
  }

  /** Gives the file the columns in the fields. Changes are sent one after another, so that the last one stands. */
  async function apply() {
    const target = id;
    const body = { columns: columns.read() };
    clearErrors(node);
    if (isShared() && (!state.file || unused())) return offerCopy(SHARED);
    const saved = saving.then(() => send("POST", route`/files/${target}`, body));
    saving = saved.catch(() => {});
    recheck();
    const mine = controller.signal;
    await saved.catch(async (error) => {
      if (error.status === 0) await settled(); // the check shows whether only the reply was lost
      if (error.status === 0 && !unused()) return;
      if (mine.aborted || error.status === 404) return;
      details.open = true;
      if (error.code === "in_use") offerCopy(USED);
      else showError(error, copyOffer, editor);
    });
  }

  function offerCopy(reason) {
    const copy = async () => {
      const { signal } = controller;
      const options = { columns: columns.read(), signal };
      try {
        onCopy(await uploadFile(await fileContent(state.file ?? (await get(route`/files/${id}`)), signal), options));
      } catch (error) {
        if (!signal.aborted) throw error;
      }
    };
    fill(copyOffer, h("p.notice.warn", reason), actionButton("Make a copy with these columns", copy));
  }

  /** Shows this file, or none. `ownColumns` go into the fields in place of the file's, and `use` gives them to it. */
  function inspect(fileId, ownColumns, { use = false } = {}) {
    if (fileId !== id) columns.offer({ names: [], sheets: [] });
    id = fileId;
    typed = Boolean(ownColumns);
    columns.show(ownColumns ?? {});
    clearErrors(node);
    if (use && ownColumns) apply();
    else recheck();
    announceChange(node);
  }

  /** Waits for the check. It is repeated if it was cut off, or if the file has since been changed or deleted. */
  async function checked() {
    await settled();
    const before = state;
    if (!id || before.busy) return;
    const changed = await get(route`/files/${id}`).then(
      (file) => !sameColumns(file.columns, before.file?.columns),
      (error) => error.status === 404,
    );
    if (state === before && (changed || isOutage(state.error))) {
      typed ||= Boolean(state.file); // the user agreed to the columns on show, and not to someone else's
      recheck();
    }
    await settled();
  }

  async function settled() {
    for (let awaited; awaited !== work;) await (awaited = work);
  }

  /** Returns why the file cannot be used as it is shown, or null if it can. */
  function refusal() {
    if (state.busy) return "its rows are still being checked. Try again in a moment.";
    if (!unused()) return problem() ?? null;
    details.open = true;
    return UNUSED_COLUMNS;
  }

  /** Lets the fields follow the file again, once it has the columns that were typed. */
  function forgetTyping() {
    if (!typed || !state.file || unused()) return;
    typed = false;
    announceChange(node);
  }

  showButtons();
  const typedColumns = () => (typed ? columns.read() : null);
  const unsavedColumns = () => (!state.file || unused() ? typedColumns() : null);
  return Object.assign(node, {
    inspect,
    recheck,
    settled,
    checked,
    refusal,
    typedColumns,
    unsavedColumns,
    forgetTyping,
  });
}

/** Returns whether an error says nothing about the file, so that another try may succeed. */
function isOutage(error) {
  return Boolean(error) && ![400, 404].includes(error.status);
}

function previewRows({ data, has_more }) {
  const [first, ...rest] = data.map(({ line, unit, item }) =>
    h("article.row", h("span.note", `${unit === "row" ? "Row" : "Line"} ${line}`), datasetRow(item)),
  );
  return [first, rest.length > 0 && h("details", h("summary", has_more ? "The next rows" : "The other rows"), rest)];
}
