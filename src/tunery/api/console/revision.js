// The review screen's side panel: edit the grader, try it, and go on with it.

import { get, route, send } from "./api.js";
import { fill, h, redrawing } from "./dom.js";
import { auditResult, rescoringResult } from "./findings.js";
import { score } from "./format.js";
import { action, checkbox, field, select } from "./forms.js";
import { graderEditor } from "./grader_editor.js";
import { note, panel } from "./widgets.js";

// An edit outlasts a visit to another page.
const drafts = new Map();

/** `view` has `step()`, which is the one on show, `open(rollout)` and `showRevised(scores)`. */
export async function revision(progress, task, view) {
  const draft = JSON.stringify([progress.job.id, task.name, task.grader]);
  if (!drafts.has(draft)) {
    const made = graderEditor(task.grader);
    drafts.set(draft, { editor: made, original: JSON.stringify(made.read()) });
  }
  const { editor, original } = drafts.get(draft);
  const savedName = task.grader.name.match(/^([\w.-]+)@\d+$/)?.[1];
  const saving = savedName && checkbox(`Save an edit as the next version of ${savedName}`, { checked: true });
  const scope = select([
    ["", "The latest 32 groups"],
    ["step", "The step on show"],
  ]);
  const [result, onward] = [h("div", { "aria-live": "polite" }), h("section.onward")];

  async function rescore() {
    const step = (scope.value && view.step()) || null;
    const found = await send("POST", `${progress.path}/rescore`, {
      grader: editor.read(),
      task: task.name,
      step,
      every_score: true,
    });
    fill(result, rescoringResult(found, view.open));
    view.showRevised(found.scores);
  }

  async function audit() {
    const { training_file: file, environment, name } = task;
    const body = { grader: editor.read(), file, environment, job: progress.job.id, task: name };
    fill(result, auditResult(await send("POST", "/graders/audit", body)));
  }

  /** Nothing, if it has not been edited. */
  async function change() {
    let grader = editor.read();
    if (JSON.stringify(grader) === original) return {};
    if (saving?.control.checked) {
      const { version } = await send("PUT", route`/graders/${savedName}`, { grader });
      grader = { type: "saved", name: savedName, version };
    } else if (savedName) {
      grader = { ...grader, name: `${savedName} (edited)` };
    }
    return { grader, task: task.name };
  }

  const start = select([]);
  const fork = async () => {
    const made = await send("POST", `${progress.path}/fork`, { step: Number(start.value), ...(await change()) });
    location.hash = route`#/jobs/${made.id}`;
  };
  const showOnward = redrawing(onward, ({ paused, live, checkpoints }) => {
    const best = checkpoints.find((each) => each.fine_tuned_model_checkpoint === progress.job.best_model);
    const chosen = start.value || String(best?.step_number);
    const options = checkpoints.map(({ step_number: step, metrics }) => {
      const evaluated = metrics.full_valid_evaluation_score;
      return new Option(`Step ${step}${evaluated == null ? "" : `, evaluation score ${score(evaluated)}`}`, step);
    });
    fill(start, options, new Option("Step 0, the model that it began with", 0));
    if ([...start.options].some((option) => option.value === chosen)) start.value = chosen;
    return [
      paused &&
        action("Resume with this grader", async () => progress.change("resume", await change()), { kind: "primary" }),
      live && !paused && note("Pause the job to go on with another grader."),
      h(
        "div.beside",
        field("Fork from", start),
        action("Fork", fork, { question: "Start a new job from that step, with this grader?" }),
      ),
    ];
  });
  const refresh = async () => {
    const { data: checkpoints } = await get(`${progress.path}/checkpoints`, { limit: 200 });
    showOnward({ paused: progress.job.status === "paused", live: !progress.job.finished_at, checkpoints });
  };
  await refresh();

  const trying = h(
    "section",
    h("div.beside", field("Rollouts to rescore", scope), action("Rescore", rescore), action("Audit", audit)),
  );
  const title = `${task.grader.name}${task.name ? `, for ${task.name}` : ""}`;
  return Object.assign(panel(`Edit the grader: ${title}`, editor, trying, result, saving, onward), { refresh });
}
