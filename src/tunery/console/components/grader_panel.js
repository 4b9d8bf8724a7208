// The review screen's side panel: edit the grader, and try the edit.

import { send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { draftOf } from "./grader_drafts.js";
import { auditResult, rescoringResult } from "./grader_results.js";
import { action, field, select } from "./forms.js";
import { onward } from "./resume_or_fork.js";
import { note, panel } from "./widgets.js";

/** `view` has `step()`, which is the one that was chosen, `open(rollout)` and `showRevised(scores)`. */
export async function revision(progress, task, view) {
  const draft = draftOf(progress.job, task);
  const [place, result] = [h("div", { oninput: changed }, draft.editor), h("div", { "aria-live": "polite" })];
  const revert = () => (draft.revert(), fill(place, draft.editor), changed());
  const edited = h("p.note", "Edited. ", action("Revert", revert, { kind: "link", question: "Throw the edit away?" }));
  const scope = select([
    ["step", "The chosen step's, if any"],
    ["latest", "The latest 32 groups"],
  ]);
  let edits = 0;

  /** What was found of other text would mislead. */
  function changed() {
    edits++;
    edited.hidden = !draft.edited;
    fill(result);
    view.showRevised({});
  }

  async function tryOut(path, body, show) {
    const asked = edits;
    const found = await send("POST", path, { grader: draft.editor.read(), task: task.name, ...body });
    if (asked === edits) fill(result, show(found));
  }

  const rescore = () =>
    tryOut(
      `${progress.path}/rescore`,
      { step: (scope.value === "step" && view.step()) || null, every_score: true },
      (found) => {
        const unseen =
          !view.showRevised(found.scores) &&
          note("None of the rollouts on show is among these. Only training rollouts are rescored.");
        return [rescoringResult(found, view.open), unseen];
      },
    );
  const audit = () =>
    tryOut(
      "/graders/audit",
      { file: task.training_file, environment: task.environment, job: progress.job.id },
      auditResult,
    );
  const trying = h(
    "section",
    h("div.beside", field("Rollouts to rescore", scope), action("Rescore", rescore), action("Audit", audit)),
  );
  const goingOn = await onward(progress, task, draft);
  const title = `Edit the grader: ${task.grader.name}${task.name ? `, for ${task.name}` : ""}`;
  edited.hidden = !draft.edited;
  return Object.assign(panel(title, place, edited, trying, result, goingOn), { refresh: goingOn.refresh });
}
