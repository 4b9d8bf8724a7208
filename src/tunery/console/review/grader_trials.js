// Tries an edited grader, by a rescoring or an audit. Each result is shown only while all that it rests on is unchanged.

import { send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { actionButton, field, select } from "../components/forms.js";
import { note } from "../components/widgets.js";
import { auditResult, rescoringResult } from "../graders/grader_results.js";

const SCOPES = [
  ["step", "The chosen step, if any"],
  ["latest", "The latest 32 groups"],
];
// The latest trial of each kind outlives the page, so that Back from a finding's mark returns to the audit.
const latest = { rescoring: null, audit: null };

/** Returns the controls and their results. Call their `show(draft)` whenever the draft, the job or `view` has changed. */
export function graderTrials(progress, view) {
  let draft;
  const scope = select(SCOPES, { value: latest.rescoring?.scope, onchange: () => show(draft) });
  const boxes = { rescoring: h("div"), audit: h("div") };
  const results = h("div", { "aria-live": "polite" });
  const drawn = {};

  const step = () => (scope.value === "step" && view.step()) || null;
  const causeOf = (kind) => {
    const { job, task, editor } = draft;
    const own = kind === "audit" ? view.marks.summary(task.name) : [scope.value, job.status];
    return JSON.stringify([job.id, job.grader_version, task.name, editor.value, own]);
  };
  const holds = (kind, trial) => trial.cause === causeOf(kind) && (kind === "audit" || trial.steps.includes(step()));

  async function run(kind, path, body) {
    const trial = { cause: causeOf(kind), scope: scope.value, steps: [step()], jobStep: draft.job.step };
    const request = { grader: draft.editor.read(), task: draft.task.name, ...body };
    latest[kind] = null;
    show(draft);
    try {
      trial.outcome = await send("POST", path, request);
    } catch (error) {
      if (holds(kind, trial)) throw error;
    }
    if (view.signal.aborted || !trial.outcome || !holds(kind, trial)) return;
    latest[kind] = trial;
    show(draft);
  }

  function rescoringSummary(trial) {
    // Opening one of the summary's own rollouts must not remove the summary.
    const open = (rollout) => {
      trial.steps[1] = rollout.step;
      return view.open(rollout);
    };
    const which = trial.steps[0] ? `step ${trial.steps[0]}` : `the latest groups, up to step ${trial.jobStep}`;
    return [note(`Rescored: the training rollouts of ${which}.`), rescoringResult(trial.outcome, open)];
  }

  function show(shownDraft) {
    draft = shownDraft;
    for (const [kind, box] of Object.entries(boxes)) {
      if (latest[kind] && !holds(kind, latest[kind])) latest[kind] = null;
      const trial = latest[kind];
      if (trial === (drawn[kind] ?? null)) continue;
      drawn[kind] = trial;
      results.prepend(fill(box, trial && (kind === "audit" ? auditResult(trial.outcome) : rescoringSummary(trial))));
      if (kind === "rescoring") view.showRevised(trial?.outcome.scores ?? {});
    }
  }

  const rescore = () => run("rescoring", `${progress.path}/rescore`, { step: step(), every_score: true });
  const audit = () => {
    const { job, task } = draft;
    return run("audit", "/graders/audit", { file: task.training_file, environment: task.environment, job: job.id });
  };
  const buttons = [actionButton("Rescore", rescore), actionButton("Audit", audit)];
  const controls = h("section", h("div.beside", field("Rollouts to rescore", scope), buttons));
  return Object.assign(h("div", controls, results), { show });
}
