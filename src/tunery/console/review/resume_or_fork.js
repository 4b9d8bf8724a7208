// Continues training with an edited grader: saves the edit if asked to, then resumes or forks the job.

import { get, route, send } from "../lib/api.js";
import { fill, h, redrawOnChange } from "../lib/dom.js";
import { score } from "../lib/format.js";
import { actionButton, checkbox, field, select } from "../components/forms.js";
import { note } from "../components/widgets.js";

/** Returns the controls. Their `refresh()` updates them for the job's status and checkpoints. */
export async function resumeOrFork(progress, task, draft) {
  // A saved grader appears in a job as "name@version".
  const [, name, jobVersion] = task.grader.name.match(/^([\w.-]+)@(\d+)$/) ?? [];
  const path = route`/graders/${name}`;
  let latestVersion =
    name && (await get(path).catch((error) => (error.status === 404 ? {} : Promise.reject(error)))).version;
  const overwriteWarning = latestVersion > jobVersion ? `, in place of its later version ${latestVersion}` : "";
  const saveCheckbox =
    latestVersion &&
    checkbox(`Save an edit as the next version of ${name}${overwriteWarning}`, { checked: !overwriteWarning });

  /** Calls `submit` with the request's `grader` and `task` fields, or with no fields if there is no edit. */
  async function withEdit(submit) {
    const grader = draft.editor.read();
    if (!draft.edited) return submit({});
    if (!saveCheckbox?.control.checked)
      return submit({ grader: name ? { ...grader, name: `${name} (edited)` } : grader, task: task.name });
    const { version: currentVersion } = await get(path);
    if (currentVersion !== latestVersion)
      throw new Error(
        `Version ${currentVersion} of ${name} was saved meanwhile. Continue without saving, or reopen this page.`,
      );
    ({ version: latestVersion } = await send("PUT", path, { grader }));
    return submit({ grader: { type: "saved", name, version: latestVersion }, task: task.name }).catch((error) => {
      throw new Error(`${error.message} The edit is saved as version ${latestVersion} of ${name}.`);
    });
  }

  let chosenStep;
  const stepSelect = select([], { onchange: () => (chosenStep = stepSelect.value) });
  const resume = () => withEdit((edit) => progress.change("resume", edit));
  const fork = async () => {
    const forkedJob = await withEdit((edit) =>
      send("POST", `${progress.path}/fork`, { step: Number(stepSelect.value), ...edit }),
    );
    location.hash = route`#/jobs/${forkedJob.id}`;
  };
  const controls = h("div");
  const show = redrawOnChange(controls, ({ status, finished, checkpoints }) => {
    const options = checkpoints.map(({ step_number: step, fine_tuned_model_checkpoint: model, metrics }) => {
      const evaluationScore = metrics.full_valid_evaluation_score;
      const label = `Step ${step}${evaluationScore == null ? "" : `, evaluation score ${score(evaluationScore)}`}`;
      return new Option(label, step, model === progress.job.best_model);
    });
    fill(stepSelect, options, new Option("Step 0, the job's starting model", 0, progress.job.beat_start === false));
    const choices = [...stepSelect.options];
    const chosen = choices.find((choice) => choice.value === chosenStep);
    const best = choices.findLast((choice) => choice.defaultSelected);
    (chosen ?? best ?? choices[0]).selected = true;
    return [
      status === "paused"
        ? actionButton("Resume with this grader", resume, { kind: "primary" })
        : !finished && note("Pause the job to resume it with an edited grader."),
      h(
        "div.beside",
        field("Fork from", stepSelect),
        actionButton("Fork", fork, { question: "Start a new job from that step, with this grader?" }),
      ),
    ];
  });
  const refresh = async () => {
    const { data: checkpoints } = await get(`${progress.path}/checkpoints`, { limit: 200 });
    show({ status: progress.job.status, finished: progress.job.finished_at, checkpoints });
  };
  await refresh();
  return Object.assign(h("section.resume-or-fork", saveCheckbox, controls), { refresh });
}
