// A file's page: its rows as a job would read them, its columns, and what uses it.

import { get, route } from "../lib/api.js";
import { fill, h, redrawOnChange } from "../lib/dom.js";
import { size, time } from "../lib/format.js";
import { poll } from "../lib/refresh.js";
import { compositeControl, keepDraft } from "../components/form_drafts.js";
import { field, fields, select } from "../components/forms.js";
import { clearErrors } from "../components/problems.js";
import { badge, code, facts, heading, note, panel, table } from "../components/widgets.js";
import { sameColumns } from "./column_fields.js";
import { fileButtons } from "./file_buttons.js";
import { fileInspector } from "./file_inspector.js";

const READINGS = [
  ["", "Prompts, for a grader"],
  ["supervised", "Supervised examples"],
];
const USE_COLUMNS = {
  Name: useLink,
  Status: (use) => badge(use.status),
  Created: (use) => time(use.created_at),
  "Needs the file": (use) => (use.needs_file ? "Yes" : "No"),
};

export async function file({ id, signal }) {
  const load = () => Promise.all([get(route`/files/${id}`), get(route`/files/${id}/uses`)]).catch(nothingIfGone);
  const [stored, uses] = await load();
  if (!stored) return noSuchFile(id);
  const usesBox = h("div");
  const showUses = redrawOnChange(usesBox, ({ data, has_more }) => [
    table(USE_COLUMNS, data, "No job, evaluation or schedule uses this file."),
    has_more && note(`These are the first ${data.length}.`),
  ]);
  const rows = rowsPanel(id, signal);
  const about = {
    Id: code(id),
    Size: size(stored.bytes),
    Created: time(stored.created_at),
    Expires: stored.expires_at && time(stored.expires_at),
  };
  const toList = () => signal.aborted || location.replace("#/files");
  const top = h("section", heading(stored.filename, fileButtons(stored, toList)));
  const page = h("div", top, panel("", facts(about, "inline")), rows, panel("Used by", usesBox));
  showUses(uses);
  let wasNeeded = isNeeded(uses);
  const refresh = async () => {
    const [current, currentUses] = await load();
    if (!current) return fill(page, noSuchFile(id));
    showUses(currentUses);
    if (wasNeeded && !isNeeded(currentUses)) clearErrors(top); // Delete may have been refused for that reason
    wasNeeded = isNeeded(currentUses);
    rows.follow(current);
  };
  poll(signal, refresh, 3);
  return page;
}

/** Returns the panel of the file's rows. Its `follow(file)` reads them again if someone has changed the columns. */
function rowsPanel(id, signal) {
  const reading = select(READINGS, { onchange: () => inspector.recheck() });
  const problemBox = h("div");
  let shown;
  const inspector = fileInspector({
    reading: () => ({ supervised: Boolean(reading.value) }),
    onState({ file, problem }) {
      shown = file;
      fill(problemBox, problem && h("p.problem", { role: "alert" }, problem[0].toUpperCase() + problem.slice(1)));
      inspector.forgetTyping();
    },
    onCopy(copy) {
      inspector.inspect(id, null);
      location.hash = route`#/files/${copy.id}`;
    },
    signal,
  });
  const set = (columns) => inspector.inspect(id, columns);
  compositeControl(inspector, "Columns", { get: inspector.typedColumns, set });
  set(null);
  const editor = h("div", inspector);
  const draft = keepDraft(`columns of ${id}`, editor);
  const follow = (current) => shown && !sameColumns(shown.columns, current.columns) && inspector.recheck();
  return Object.assign(panel("Rows", fields(field("Read as", reading)), problemBox, draft.notice, editor), { follow });
}

function isNeeded(uses) {
  return uses.data.some((use) => use.needs_file);
}

function useLink({ kind, id, name }) {
  if (kind === "schedule") return h("a", { href: "#/aliases" }, `Schedule of ${name}`);
  const label = `${kind === "job" ? "Job" : "Evaluation"} ${name ?? id}`;
  return h("a", { href: route`#/${`${kind}s`}/${id}` }, label);
}

function nothingIfGone(error) {
  if (error.status !== 404) throw error;
  return [];
}

function noSuchFile(id) {
  const link = h("a", { href: "#/files" }, "See your files");
  return [heading("No such file"), note("The file ", code(id), " has been deleted, or was never here. ", link, ".")];
}
