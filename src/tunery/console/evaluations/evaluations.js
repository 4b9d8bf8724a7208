// The Evaluations pages: the list, with a form to start one, and one evaluation's results and answers side by side.

import { get, route, send } from "../lib/api.js";
import { poll } from "../lib/refresh.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { NONE, count, milliseconds, money, score, servingOption, time } from "../lib/format.js";
import { fileChooser } from "../files/file_chooser.js";
import { field, fields, form, input, select } from "../components/forms.js";
import { graderChooser } from "../graders/grader_editor.js";
import { answer, textBlock } from "../components/transcript.js";
import { badge, code, facts, heading, note, pagedList, panel, table } from "../components/widgets.js";

const rowProgress = (item) => (item.total_rows ? `${count(item.rows_done)} of ${count(item.total_rows)}` : NONE);

export async function evaluations({ signal }) {
  const columns = {
    Evaluation: (item) => h("a", { href: route`#/evaluations/${item.id}` }, item.id),
    Models: (item) =>
      item.settings.models.map(({ label, model }, index) =>
        h("div", item.results[index] && h("b", `${score(item.results[index].score.mean)} `), code(label ?? model)),
      ),
    Status: (item) => [badge(item.status), item.warnings.length > 0 && [" ", h("span.badge.warn", "with warnings")]],
    Rows: rowProgress,
    Created: (item) => time(item.created_at),
  };
  const empty = "No evaluations yet. An evaluation compares models on the same held-out rows.";
  const [list, models, file, grader] = await Promise.all([
    pagedList(signal, "/evaluations", (items) => table(columns, items, empty)),
    get("/models"),
    fileChooser("Held-out data"),
    graderChooser("Grader"),
  ]);
  const options = models.data.map(servingOption);
  const start = async ({ baseline, candidate, tokens }) => {
    const body = {
      models: [baseline, candidate].filter(Boolean),
      file: file.read(),
      grader: grader.read(),
      max_completion_tokens: Number(tokens),
    };
    location.hash = route`#/evaluations/${(await send("POST", "/evaluations", body)).id}`;
  };
  const modelFields = fields(
    field("Baseline", select(options, { name: "baseline" })),
    field("Candidate", select([["", "None"], ...options], { name: "candidate" })),
    input("Longest answer, in tokens", "tokens", { type: "number", min: 1, value: 256, required: true }),
  );
  return [
    heading("Evaluations"),
    panel("", list),
    panel("New evaluation", form({ button: "Evaluate", draft: "new evaluation" }, start, modelFields, file, grader)),
  ];
}

export async function evaluation({ id, signal }) {
  const path = route`/evaluations/${id}`;
  const summary = h("div");
  let current = await get(path);
  const answers = await pagedList(null, `${path}/answers`, (data) => data.map(sideBySide));
  const show = redrawOnChange(summary, () => [
    heading("Evaluation", badge(current.status), h("span.note", `${current.id} · rows: ${rowProgress(current)}`)),
    current.error && h("p.notice.bad", current.error.message),
    current.warnings.map((warning) => h("p.notice.warn", warning)),
    !current.error && panel("", resultsTable(current.results)),
  ]);
  show(current);
  let ended = false;
  poll(signal, async () => {
    if (ended) return;
    current = await get(path);
    show(current);
    await answers.refresh();
    ended = ["succeeded", "failed"].includes(current.status);
  });
  return [summary, answers];
}

function meanAndInterval(estimate, signed) {
  const write = (value) => (signed && value > 0 ? "+" : "") + score(value);
  return (
    estimate && [
      h("b", write(estimate.mean)),
      estimate.low != null && note(`${write(estimate.low)} to ${write(estimate.high)}`),
    ]
  );
}

function resultsTable(modelResults) {
  const guardRailColumns = Object.keys(modelResults[0]?.guard_rails ?? {}).map((name) => [
    `Guard rail: ${name}`,
    (result) => meanAndInterval(result.guard_rails[name].score),
  ]);
  const columns = {
    Model: (result) => code(result.label),
    Score: (result) => meanAndInterval(result.score),
    "Against the first": (result) => meanAndInterval(result.difference, true),
    ...Object.fromEntries(guardRailColumns),
    Errors: (result) => [count(result.errors), result.first_error && note(result.first_error)],
    "Cut off": (result) => count(result.truncated),
    "Median latency": (result) => milliseconds(result.latency_p50),
    "Cost of 1,000 requests": (result) => money(result.micros_per_1000_requests),
  };
  return [
    table(columns, modelResults, "Results come when every row is done."),
    modelResults.length > 0 && note("Ranges are 95% confidence intervals, and need at least ten rows."),
  ];
}

function sideBySide({ line, prompt, outcomes }) {
  const card = ([label, outcome]) =>
    h(
      "article.card",
      h(
        "header",
        h("b.score", score(outcome.score)),
        outcome.finish_reason === "length" && h("span.badge.warn", "cut off"),
        code(label),
      ),
      answer(outcome),
      facts(
        [...Object.entries(outcome.parts), ...Object.entries(outcome.guard_rails)].map(([name, value]) => [
          name,
          score(value),
        ]),
        "parts",
      ),
      outcome.error && h("p.notice.bad", outcome.error),
    );
  return panel(`Line ${line}`, textBlock(prompt, "prompt"), h("div.cards.wide", Object.entries(outcomes).map(card)));
}
