// Starting a job: upload, preview, audit, estimate, run.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { fileChooser } from "../components/file_chooser.js";
import { auditResult } from "../components/grader_results.js";
import { count, duration, micros, modelOption, roughMoney } from "../lib/format.js";
import { action, checkbox, dollars, field, fields, input, select } from "../components/forms.js";
import { graderChooser } from "../components/grader_editor.js";
import { facts, heading, note, panel } from "../components/widgets.js";

const METHODS = [
  ["reinforcement", "Reinforcement, by a grader"],
  ["supervised", "Supervised, by examples"],
];
const COMMON = { max_steps: "Steps", batch_size: "Prompts per step", learning_rate: "Learning rate" };
const SAMPLING = {
  group_size: "Answers per prompt",
  max_completion_tokens: "Longest answer, in tokens",
  review_every: "Steps between reviews",
};

export async function newJob() {
  const method = select(METHODS, { onchange: showMethod });
  const supervised = () => method.value === "supervised";
  const [models, training, validation, grader, evaluationGrader] = await Promise.all([
    get("/models"),
    fileChooser("Training data", { supervised }),
    fileChooser("Validation data", { supervised, optional: true }),
    graderChooser("Grader"),
    graderChooser("Evaluation grader", {
      optional: true,
      hint: "Gives an independent score on the validation data, and is never trained on.",
    }),
  ]);
  const model = select(models.data.map((each) => modelOption(each.id)));
  const numbers = (labels) =>
    Object.entries(labels).map(([name, label]) => input(label, name, { inputmode: "decimal", placeholder: "Default" }));
  const [common, sampling] = [numbers(COMMON), numbers(SAMPLING)];
  const others = input("Other hyperparameters", null, { placeholder: "recipe=dapo lora_rank=32" });
  const pausing = checkbox("Pause on an alarm", { checked: true });
  const name = input("Name", null, { maxlength: 64 }, "It goes into the model's name.");
  const budget = dollars(
    "Budget in dollars",
    null,
    { placeholder: "None" },
    "The job pauses once it has cost this much.",
  );
  const [audited, estimated] = [h("div", { "aria-live": "polite" }), h("div", { "aria-live": "polite" })];

  function hyperparameters() {
    const boxes = [...common, ...(supervised() ? [] : sampling)].map(({ control }) => [
      control.name,
      control.value.trim(),
    ]);
    const pairs = (others.control.value.match(/\S+/g) ?? []).map((pair) => {
      if (!/^\w+=./.test(pair)) throw new Error(`Other hyperparameters: write “${pair}” as name=value.`);
      return pair.split(/=(.*)/, 2);
    });
    const given = [...boxes.filter(([, text]) => text), ...pairs].map(([key, text]) => [key, typed(text)]);
    return { ...(supervised() ? {} : { pause_on_alarm: pausing.control.checked }), ...Object.fromEntries(given) };
  }

  function request() {
    if (!budget.control.checkValidity()) throw new Error("Budget in dollars: give an amount such as 12.50.");
    const graders = supervised() ? {} : { grader: grader.read(), evaluation_grader: evaluationGrader.read() };
    return {
      model: model.value,
      training_file: training.read(),
      validation_file: validation.read(),
      suffix: name.control.value.trim() || null,
      budget_micros: micros(budget.control.value),
      method: { type: method.value, [method.value]: { ...graders, hyperparameters: hyperparameters() } },
    };
  }

  async function audit() {
    const asked = () => ({ grader: grader.read(), file: training.read() });
    const found = await unlessChanged("/graders/audit", asked);
    fill(audited, auditResult(found));
  }

  async function estimate() {
    const found = await unlessChanged("/fine_tuning/estimates", request);
    const high = found.high_micros > 1.1 * found.amount_micros ? roughMoney(found.high_micros) : null;
    const figures = {
      Cost: `about ${roughMoney(found.amount_micros)}`,
      "If every answer is cut off": high,
      Time: `about ${duration(found.seconds)}`,
      Steps: count(found.steps),
    };
    fill(
      estimated,
      facts(figures),
      found.notes.map((each) => note(each)),
    );
  }

  async function start() {
    location.hash = route`#/jobs/${(await send("POST", "/fine_tuning/jobs", request())).id}`;
  }

  const grading = panel("Grader", grader, h("section", action("Audit the grader", audit), audited), evaluationGrader);
  function showMethod() {
    for (const each of [grading, pausing, ...sampling]) each.hidden = supervised();
    for (const chooser of [training, validation]) chooser.refresh();
  }

  // An audit or an estimate of something else would mislead.
  const oninput = (event) => {
    fill(estimated);
    if (grader.contains(event.target) || training.contains(event.target)) fill(audited);
  };
  return h(
    "div.steps",
    { oninput },
    heading("New job"),
    panel("Model", fields(field("Start from", model), field("Method", method), name)),
    panel("Data", training, validation),
    grading,
    panel("Settings", fields(common, sampling, others, budget), pausing),
    panel(
      "Estimate and start",
      estimated,
      h("div.buttons", action("Estimate", estimate), action("Start the job", start, { kind: "primary" })),
    ),
  );
}

/** What is neither a number nor a truth value stays text, for the server to accept or refuse by name. */
function typed(text) {
  if (/^(true|false)$/i.test(text)) return text.toLowerCase() === "true";
  return Number.isFinite(Number(text)) ? Number(text) : text;
}

async function unlessChanged(path, read) {
  const body = read();
  const found = await send("POST", path, body);
  if (JSON.stringify(body) !== JSON.stringify(read())) throw new Error("The form changed meanwhile. Try again.");
  return found;
}
