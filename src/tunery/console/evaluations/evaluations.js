// The Evaluations page: the list, and a form to start one.

import { get, route, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { storedDraft } from "../lib/drafts.js";
import { servingOption, time } from "../lib/format.js";
import { may } from "../lib/session.js";
import { field, fields, form, input, select } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { code, heading, pagedList, panel, table } from "../components/widgets.js";
import { fileChooser } from "../files/file_chooser.js";
import { blameGrader, graderChooser } from "../graders/grader_chooser.js";
import { graderName } from "../graders/grader_view.js";
import { rowProgress, statusBadge } from "./evaluation.js";
import { scoreWriter } from "./results.js";
import { rowsAddress } from "./rows.js";

const DRAFT = "new evaluation";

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
    const sent = node.draft.edits();
    const body = {
      models: [baseline.value, candidate.value].filter(Boolean),
      file: file.read(),
      grader: grader.read(),
      max_completion_tokens: Number(tokens),
    };
    await send("POST", "/fine_tuning/alpha/graders/validate", { grader: body.grader }).catch(blameGrader);
    const { id } = await send("POST", "/evaluations", body).catch((error) => {
      const named = [candidate, baseline].find(({ value }) => value && error.message.includes(value));
      if (error.param === "model" && named) throw new FieldError(named, error.message);
      return blameGrader(error);
    });
    if (signal.aborted) return;
    history.replaceState({ sent }, "");
    location.hash = route`#/evaluations/${id}`;
  };
  const length = { type: "number", min: 1, value: 256, required: true, "data-param": "max_completion_tokens" };
  const modelFields = fields(
    field("Baseline", baseline),
    field("Candidate", candidate),
    input("Longest answer, in tokens", "tokens", length),
  );
  restoreSentForm();
  const node = form({ button: "Evaluate", draft: DRAFT }, start, modelFields, file, grader);
  return node;
}

/** After Back from an evaluation that was started here, makes what was sent the draft, unless there is a newer one. */
function restoreSentForm() {
  const draft = storedDraft(DRAFT);
  if (history.state?.sent && !draft.read()) draft.write(history.state.sent);
  history.replaceState(null, "");
}
