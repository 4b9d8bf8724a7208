// The Evaluations page: the list, and a form to start one.

import { get, route, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { servingOption, time } from "../lib/format.js";
import { may } from "../lib/session.js";
import { field, fields, form, input, select } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { code, heading, pagedList, panel, table } from "../components/widgets.js";
import { fileChooser } from "../files/file_chooser.js";
import { graderChooser } from "../graders/grader_chooser.js";
import { graderName } from "../graders/grader_view.js";
import { rowProgress, statusBadge } from "./evaluation.js";
import { scoreWriter } from "./results.js";
import { rowsAddress } from "./rows.js";

export async function evaluations({ signal }) {
  const columns = {
    Evaluation: (item) => h("a", { href: route`#/evaluations/${item.id}` }, item.id),
    Models: modelsAndScores,
    Grader: (item) => graderName(item.settings.grader),
    Status: (item) => [statusBadge(item), " ", warningsLink(item)],
    Rows: rowProgress,
    Created: (item) => time(item.created_at),
  };
  const empty = "No evaluations yet. An evaluation compares models on the same held-out rows.";
  const [list, newForm] = await Promise.all([
    pagedList(signal, "/evaluations", (items) => table(columns, items, empty)),
    may("train") && evaluationForm(signal),
  ]);
  return [heading("Evaluations"), panel("", list), newForm && panel("New evaluation", newForm)];
}

function modelsAndScores({ settings, results }) {
  const write = scoreWriter(results.map((result) => result.score.mean));
  return settings.models.map(({ label, model }, index) =>
    h("div", results[index] && h("b", `${write(results[index].score.mean)} `), code(label ?? model)),
  );
}

function warningsLink({ id, warnings, results }) {
  const only = results.some((result) => result.errors) ? "errors" : null;
  return warnings.length > 0 && h("a.badge.warn", { href: rowsAddress(id, { only }) }, "with warnings");
}

async function evaluationForm(signal) {
  const [models, file, grader] = await Promise.all([
    get("/models"),
    fileChooser("Held-out data", { param: "file", signal }),
    graderChooser("Grader"),
  ]);
  const options = models.data.map(servingOption);
  const baseline = select(options, { name: "baseline", "data-param": "models[0]" });
  const candidate = select([["", "None"], ...options], { name: "candidate", "data-param": "models[1]" });
  const start = async ({ tokens }) => {
    if (candidate.value === baseline.value)
      throw new FieldError(candidate, "this is the baseline too. Choose another model, or None.");
    await file.checked();
    const { id } = await send("POST", "/evaluations", {
      models: [baseline.value, candidate.value].filter(Boolean),
      file: file.read(),
      grader: grader.read(),
      max_completion_tokens: Number(tokens),
    });
    if (!signal.aborted) location.hash = route`#/evaluations/${id}`;
  };
  const length = { type: "number", min: 1, value: 256, required: true, "data-param": "max_completion_tokens" };
  const modelFields = fields(
    field("Baseline", baseline),
    field("Candidate", candidate),
    input("Longest answer, in tokens", "tokens", length),
  );
  return form({ button: "Evaluate", draft: "new evaluation" }, start, modelFields, file, grader);
}
