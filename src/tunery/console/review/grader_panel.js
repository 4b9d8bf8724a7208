// The review screen's side panel: edit the grader, try the edit, and continue training with it.

import { send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { actionButton, field, select } from "../components/forms.js";
import { draftOf } from "./grader_drafts.js";
import { auditResult, rescoringResult } from "../graders/grader_results.js";
import { resumeOrFork } from "./resume_or_fork.js";
import { note, panel } from "../components/widgets.js";

/**
 * Returns the panel for one task's grader. `view` connects it to the review screen: `step()` gives the chosen step,
 * `open(rollout)` shows a rollout's group, and `showRevised(scores)` puts new scores on the cards and says whether any
 * of them is on screen.
 */
export async function graderPanel(progress, task, view) {
  const draft = draftOf(progress.job, task);
  const editorBox = h("div", { oninput: onEdit }, draft.editor);
  const result = h("div", { "aria-live": "polite" });
  const revert = () => {
    draft.revert();
    fill(editorBox, draft.editor);
    onEdit();
  };
  const editedNote = h(
    "p.note",
    "Edited. ",
    actionButton("Revert", revert, { kind: "link", question: "Throw the edit away?" }),
  );
  const scope = select([
    ["step", "The chosen step, if any"],
    ["latest", "The latest 32 groups"],
  ]);
  let editCount = 0;

  /** Clears the results, which would mislead once the grader's text has changed. */
  function onEdit() {
    editCount++;
    editedNote.hidden = !draft.edited;
    fill(result);
    view.showRevised({});
  }

  async function tryGrader(path, body, show) {
    const editCountAtStart = editCount;
    const outcome = await send("POST", path, { grader: draft.editor.read(), task: task.name, ...body });
    if (editCountAtStart === editCount) fill(result, show(outcome));
  }

  const rescore = () =>
    tryGrader(
      `${progress.path}/rescore`,
      { step: (scope.value === "step" && view.step()) || null, every_score: true },
      (outcome) => {
        const noneShownNote =
          !view.showRevised(outcome.scores) &&
          note("None of the rollouts on screen was rescored. Only training rollouts are rescored.");
        return [rescoringResult(outcome, view.open), noneShownNote];
      },
    );
  const audit = () =>
    tryGrader(
      "/graders/audit",
      { file: task.training_file, environment: task.environment, job: progress.job.id },
      auditResult,
    );
  const trialControls = h(
    "section",
    h(
      "div.beside",
      field("Rollouts to rescore", scope),
      actionButton("Rescore", rescore),
      actionButton("Audit", audit),
    ),
  );
  const resumeControls = await resumeOrFork(progress, task, draft);
  const title = `Edit the grader: ${task.grader.name}${task.name ? `, for ${task.name}` : ""}`;
  editedNote.hidden = !draft.edited;
  return Object.assign(panel(title, editorBox, editedNote, trialControls, result, resumeControls), {
    refresh: resumeControls.refresh,
  });
}
