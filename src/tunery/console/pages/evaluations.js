// Evaluations: the list, starting one, and one's results with its answers side by side.

import { get, keepFresh, route, send } from "../lib/api.js";
import { h, redrawing } from "../lib/dom.js";
import { fileChooser } from "../components/file_chooser.js";
import { NONE, count, milliseconds, modelOption, money, score, time } from "../lib/format.js";
import { field, fields, form, input, select } from "../components/forms.js";
import { graderChooser } from "../components/grader_editor.js";
import { answer, passage } from "../components/transcript.js";
import { badge, code, facts, heading, listing, note, panel, table } from "../components/widgets.js";

const rows = (each) => (each.total_rows ? `${count(each.rows_done)} of ${count(each.total_rows)}` : NONE);

export async function evaluations({ signal }) {
  const columns = {
    Evaluation: (each) => h("a", { href: route`#/evaluations/${each.id}` }, each.id),
    Models: (each) =>
      each.settings.models.map(({ label, model }, at) =>
        h("div", each.results[at] && h("b", `${score(each.results[at].score.mean)} `), code(label ?? model)),
      ),
    Status: (each) => badge(each.status),
    Rows: rows,
    Created: (each) => time(each.created_at),
  };
  const empty = "No evaluations yet. One compares models on the same held-out rows.";
  const [list, models, file, grader] = await Promise.all([
    listing(signal, "/evaluations", (found) => table(columns, found, empty)),
    get("/models"),
    fileChooser("Held-out data"),
    graderChooser("Grader"),
  ]);
  const options = models.data.map((each) => modelOption(each.id));
  const start = async ({ baseline, candidate, tokens }) => {
    const body = {
      models: [baseline, candidate].filter(Boolean),
      file: file.read(),
      grader: grader.read(),
      max_completion_tokens: Number(tokens),
    };
    location.hash = route`#/evaluations/${(await send("POST", "/evaluations", body)).id}`;
  };
  const contest = fields(
    field("Baseline", select(options, { name: "baseline" })),
    field("Candidate", select([["", "None"], ...options], { name: "candidate" })),
    input("Longest answer, in tokens", "tokens", { type: "number", min: 1, value: 256, required: true }),
  );
  return [
    heading("Evaluations"),
    panel("", list),
    panel("New evaluation", form("Evaluate", start, contest, file, grader)),
  ];
}

export async function evaluation({ id, signal }) {
  const [path, summary] = [route`/evaluations/${id}`, h("div")];
  let found = await get(path);
  const answers = await listing(null, `${path}/answers`, (data) => data.map(sideBySide));
  const show = redrawing(summary, () => [
    heading("Evaluation", badge(found.status), h("span.note", `${found.id} · rows: ${rows(found)}`)),
    found.error && h("p.notice.bad", found.error.message),
    panel("", results(found.results)),
  ]);
  show(found);
  let ended = false;
  keepFresh(signal, async () => {
    if (ended) return;
    show((found = await get(path)));
    await answers.refresh();
    ended = ["succeeded", "failed"].includes(found.status);
  });
  return [summary, answers];
}

function estimate(given, signed) {
  const write = (value) => (signed && value > 0 ? "+" : "") + score(value);
  return given && [h("b", write(given.mean)), given.low != null && note(`${write(given.low)} to ${write(given.high)}`)];
}

function results(found) {
  const rails = Object.keys(found[0]?.guard_rails ?? {}).map((name) => [
    `Guard rail: ${name}`,
    (each) => estimate(each.guard_rails[name].score),
  ]);
  const columns = {
    Model: (each) => code(each.label),
    Score: (each) => estimate(each.score),
    "Against the first": (each) => estimate(each.difference, true),
    ...Object.fromEntries(rails),
    Errors: (each) => [count(each.errors), each.first_error && note(each.first_error)],
    "Cut off": (each) => count(each.truncated),
    "Median latency": (each) => milliseconds(each.latency_p50),
    "1,000 requests": (each) => money(each.micros_per_1000_requests),
  };
  return [
    table(columns, found, "Results come when every row is done."),
    found.length > 0 && note("Ranges are 95% intervals, and need ten rows."),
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
  return panel(`Line ${line}`, passage(prompt, "prompt"), h("div.cards.wide", Object.entries(outcomes).map(card)));
}
