// Going on with an edited grader: saving it, and resuming or forking the job.

import { get, route, send } from "../lib/api.js";
import { fill, h, redrawing } from "../lib/dom.js";
import { score } from "../lib/format.js";
import { action, checkbox, field, select } from "./forms.js";
import { note } from "./widgets.js";

/** Its `refresh` follows the job's status and checkpoints. */
export async function onward(progress, task, draft) {
  const [, name, used] = task.grader.name.match(/^([\w.-]+)@(\d+)$/) ?? [];
  const path = route`/graders/${name}`;
  let latest = name && (await get(path).catch((error) => (error.status === 404 ? {} : Promise.reject(error)))).version;
  const behind = latest > used ? `, in place of its later version ${latest}` : "";
  const saving = latest && checkbox(`Save an edit as the next version of ${name}${behind}`, { checked: !behind });

  /** `use` is given the request's grader and task, or nothing if there is no edit. */
  async function withEdit(use) {
    const grader = draft.editor.read();
    if (!draft.edited) return use({});
    if (!saving?.control.checked)
      return use({ grader: name ? { ...grader, name: `${name} (edited)` } : grader, task: task.name });
    const { version: now } = await get(path);
    if (now !== latest)
      throw new Error(
        `Version ${now} of ${name} has been saved meanwhile. Go on without saving, or open this page again.`,
      );
    ({ version: latest } = await send("PUT", path, { grader }));
    return use({ grader: { type: "saved", name, version: latest }, task: task.name }).catch((error) => {
      throw new Error(`${error.message} The edit is saved as version ${latest} of ${name}.`);
    });
  }

  let chosen;
  const start = select([], { onchange: () => (chosen = start.value) });
  const resume = () => withEdit((edit) => progress.change("resume", edit));
  const fork = async () => {
    const made = await withEdit((edit) =>
      send("POST", `${progress.path}/fork`, { step: Number(start.value), ...edit }),
    );
    location.hash = route`#/jobs/${made.id}`;
  };
  const controls = h("div");
  const show = redrawing(controls, ({ status, finished, checkpoints }) => {
    const options = checkpoints.map(({ step_number: step, fine_tuned_model_checkpoint: model, metrics }) => {
      const evaluated = metrics.full_valid_evaluation_score;
      const label = `Step ${step}${evaluated == null ? "" : `, evaluation score ${score(evaluated)}`}`;
      return new Option(label, step, model === progress.job.best_model);
    });
    fill(start, options, new Option("Step 0, the model that it began with", 0));
    const all = [...start.options];
    (all.find((each) => each.value === chosen) ?? all.find((each) => each.defaultSelected) ?? all[0]).selected = true;
    return [
      status === "paused"
        ? action("Resume with this grader", resume, { kind: "primary" })
        : !finished && note("Pause the job to go on with another grader."),
      h(
        "div.beside",
        field("Fork from", start),
        action("Fork", fork, { question: "Start a new job from that step, with this grader?" }),
      ),
    ];
  });
  const refresh = async () => {
    const { data: checkpoints } = await get(`${progress.path}/checkpoints`, { limit: 200 });
    show({ status: progress.job.status, finished: progress.job.finished_at, checkpoints });
  };
  await refresh();
  return Object.assign(h("section.onward", saving, controls), { refresh });
}
