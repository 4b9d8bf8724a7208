// One evaluation's page: what it compares, its results, and its rows.

import { get, route, send, unlessMissing } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { NONE, count, plural, time } from "../lib/format.js";
import { latestOnly, poll } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { actionButton } from "../components/forms.js";
import { badge, code, facts, heading, notice, panel } from "../components/widgets.js";
import { graderName, graderSource } from "../graders/grader_view.js";
import { resultsTable } from "./results.js";
import { rowBrowser } from "./rows.js";

const STOP = "Stop this evaluation for good? It keeps the rows that it has answered, and its tokens so far are billed.";
const isUnfinished = ({ status }) => ["queued", "running"].includes(status);

export const rowProgress = (item) => (item.total_rows ? `${count(item.rows_done)} of ${count(item.total_rows)}` : NONE);

export function statusBadge(item) {
  if (!item.stop_requested) return badge(item.status);
  return badge(isUnfinished(item) ? "stopping" : "stopped");
}

export async function evaluation({ id, query, signal }) {
  const path = route`/evaluations/${id}`;
  const first = await get(path);
  const [file, rows] = await Promise.all([
    get(route`/files/${first.file}`).catch(unlessMissing),
    rowBrowser(first, query),
  ]);
  const [top, summary] = [h("section"), h("div")];
  const details = h("div", summary, setup(first, file), rows);

  const stop = async () => {
    await send("POST", `${path}/stop`);
    await refresh();
  };
  const remove = async () => {
    await send("DELETE", path).catch(unlessMissing);
    if (!signal.aborted) location.hash = "#/evaluations";
  };
  const buttons = (current) =>
    isUnfinished(current)
      ? !current.stop_requested && actionButton("Stop", stop, { question: STOP })
      : actionButton("Delete", remove, { question: "Delete this evaluation, with its results and its answers?" });
  const showTop = redrawOnChange(top, (current) =>
    current
      ? heading(
          "Evaluation",
          statusBadge(current),
          h("span.note", `${id} · rows: ${rowProgress(current)}`),
          may("train") && h("div.buttons", buttons(current)),
        )
      : [heading("Evaluation"), notice("warn", "This evaluation has been deleted.")],
  );
  const showSummary = redrawOnChange(summary, (current) => outcome(current, rows.link));
  const show = (current) => {
    showTop(current);
    details.hidden = !current;
    if (!current) return;
    showSummary(current);
    return rows.follow(current.rows_done);
  };
  const refresh = latestOnly(() => get(path).catch(unlessMissing), show);
  await show(first);
  poll(signal, refresh);
  return [top, details];
}

/** Shows how the evaluation has ended. `link(text, view)` returns a link to some of its rows. */
function outcome({ error, warnings, results, rows_done: done, total_rows: total }, link) {
  const wasStopped = error?.code === "stopped";
  const hasErrors = results.some((result) => result.errors) || (error && !wasStopped && done > 0);
  const covered = results.length ? ", and its results are for those alone" : "";
  const progress = done ? `after ${count(done)} of ${plural(total, "row")}${covered}` : "before it answered any row";
  return [
    wasStopped ? notice("warn", `This evaluation was stopped ${progress}.`) : notice("bad", error?.message),
    warnings.map((warning) => notice("warn", warning)),
    hasErrors && h("p", link("Show the rows with errors", { only: "errors" })),
    (!error || results.length > 0) && panel("", resultsTable(results, link)),
  ];
}

/** Shows what the evaluation was run on. `file` is null if it has been deleted. */
function setup({ settings, file: fileId, created_at: created }, file) {
  const sources = [
    ["The grader's definition", settings.grader],
    ...Object.entries(settings.guard_rails ?? {}).map(([name, grader]) => [`The guard rail ${name}`, grader]),
    ...(settings.environment ? [["The environment", settings.environment]] : []),
  ];
  const renamed = settings.models.filter(({ label, model }) => label !== model);
  const pairs = [
    ["File", file ? h("a", { href: route`#/files/${fileId}` }, file.filename) : `${fileId}, since deleted`],
    ["Grader", graderName(settings.grader)],
    ["Longest answer", plural(settings.max_completion_tokens, "token")],
    ["Started", time(created)],
    ...renamed.map(({ label, model }) => [`${label} was`, code(model)]),
  ];
  return panel(
    "",
    facts(pairs, "inline"),
    sources.map(([title, definition]) => h("details", h("summary", title), graderSource(definition))),
  );
}
