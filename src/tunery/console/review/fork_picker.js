// The menu of steps that a job can be forked from.

import { getUpTo } from "../lib/api.js";
import { fill } from "../lib/dom.js";
import { score } from "../lib/format.js";
import { latestOnly } from "../lib/refresh.js";
import { field, select } from "../components/forms.js";
import { FieldError } from "../components/problems.js";

/** Returns the field. `refresh()` fetches the checkpoints, and `read()` gives the chosen step or throws a FieldError. */
export function forkPicker(progress) {
  let chosenStep; // set once the user has made or used a choice, after which the menu no longer follows the best step
  let drawnJson;
  const menu = select([], { onchange: () => (chosenStep = menu.value) });

  function show({ data: checkpoints }) {
    const choices = choicesOf(progress.job, checkpoints);
    if (!choices.length) choices.push({ step: "", label: "Every model of this job has been deleted" });
    else if (chosenStep && !choices.some(({ step }) => step === chosenStep))
      choices.unshift({ step: "", label: `Choose again: step ${chosenStep} is no longer kept` });
    if (drawnJson === JSON.stringify(choices)) return;
    drawnJson = JSON.stringify(choices);
    fill(
      menu,
      choices.map(({ step, label }) => new Option(label, step)),
    );
    const chosen = choices.find(({ step }) => step === chosenStep || step === "");
    menu.value = (chosen ?? choices.findLast(({ best }) => best) ?? choices[0]).step;
  }

  function read() {
    if (!menu.value)
      throw new FieldError(menu, menu.length > 1 ? "choose a step that is kept." : "no model is left to fork from.");
    chosenStep = menu.value;
    return Number(chosenStep);
  }

  const refresh = latestOnly(() => getUpTo(1000, `${progress.path}/checkpoints`), show);
  return Object.assign(field("Fork from", menu), { read, refresh });
}

function choicesOf(job, checkpoints) {
  const choices = checkpoints.map(({ step_number: step, fine_tuned_model_checkpoint: model, metrics }) => {
    const evaluationScore = metrics.full_valid_evaluation_score;
    const label = `Step ${step}${evaluationScore == null ? "" : `, evaluation score ${score(evaluationScore)}`}`;
    return { step: String(step), label, best: model === job.best_model };
  });
  const start = { step: "0", label: "Step 0, the job's starting model", best: job.beat_start === false };
  return job.starting_model ? [...choices, start] : choices;
}
