// The New job page: upload and preview data, audit the grader, estimate the cost, and start the job.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, duration, roughMoney, toMicros, trainingOption } from "../lib/format.js";
import { fileChooser } from "../files/file_chooser.js";
import { actionButton, checkbox, dollarInput, field, fields, input, select } from "../components/forms.js";
import { graderChooser } from "../graders/grader_editor.js";
import { auditResult } from "../graders/grader_results.js";
import { facts, heading, note, panel } from "../components/widgets.js";

const METHODS = [
  ["reinforcement", "Reinforcement, by a grader"],
  ["supervised", "Supervised, by examples"],
];
const BASE_BITS = [
  ["", "As they are"],
  ["8", "8 bits"],
  ["4", "4 bits (QLoRA)"],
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
  const model = select(models.data.map(trainingOption));
  const validationShare = input(
    "Validation share",
    null,
    { inputmode: "decimal", placeholder: "None" },
    "In place of validation data, hold out this share of the training rows, such as 0.1.",
  );
  const numbers = (labels) =>
    Object.entries(labels).map(([name, label]) => input(label, name, { inputmode: "decimal", placeholder: "Default" }));
  const common = numbers(COMMON);
  const sampling = numbers(SAMPLING);
  const baseBits = select(BASE_BITS, { name: "base_bits" });
  const baseWeights = field("Base weights", baseBits, "Fewer bits fit a larger model, and train more slowly.");
  const otherSettings = input(
    "Other hyperparameters",
    null,
    { placeholder: "recipe=dapo lora_rank=32" },
    models.data.length ? `lora_rank may be up to ${models.data[0].max_lora_rank}.` : null,
  );
  const schema = field(
    "JSON schema",
    h("textarea.source", { rows: 3, spellcheck: "false", placeholder: "None" }),
    "Holds every answer to this schema. Call the trained model with the same one.",
  );
  const openEnv = input(
    "OpenEnv server",
    null,
    { placeholder: "None" },
    "Its URL, or endpoint:NAME. The model then plays episodes there.",
  );
  const textAction = input(
    "Text action",
    null,
    { placeholder: "None" },
    "The action's field that takes the model's text. Without it, the model calls tools.",
  );
  const environmentFields = fields(openEnv, textAction);
  const environment = () => openEnvEnvironment(openEnv.control.value.trim(), textAction.control.value.trim());
  const pauseOnAlarm = checkbox("Pause on an alarm", { checked: true });
  const name = input("Name", null, { maxlength: 64 }, "It goes into the model's name.");
  const budget = dollarInput(
    "Budget in dollars",
    null,
    { placeholder: "None" },
    "The job pauses once it has cost this much.",
  );
  const auditBox = h("div", { "aria-live": "polite" });
  const estimateBox = h("div", { "aria-live": "polite" });

  function hyperparameters() {
    const boxes = [...common, ...(supervised() ? [] : sampling)].map(({ control }) => [
      control.name,
      control.value.trim(),
    ]);
    const pairs = (otherSettings.control.value.match(/\S+/g) ?? []).map((pair) => {
      if (!/^\w+=./.test(pair)) throw new Error(`Other hyperparameters: write “${pair}” as name=value.`);
      return pair.split(/=(.*)/, 2);
    });
    const entries = [...boxes.filter(([, text]) => text), ...pairs].map(([key, text]) => [key, parseValue(text)]);
    return {
      ...(supervised() ? {} : { pause_on_alarm: pauseOnAlarm.control.checked }),
      ...(baseBits.value ? { base_bits: Number(baseBits.value) } : {}),
      ...Object.fromEntries(entries),
    };
  }

  function request() {
    if (!budget.control.checkValidity()) throw new Error("Budget in dollars: give an amount such as 12.50.");
    const reinforcement = !supervised() && {
      grader: grader.read(),
      evaluation_grader: evaluationGrader.read(),
      environment: environment(),
      response_format: responseFormat(schema.control.value),
    };
    return {
      model: model.value,
      training_file: training.read(),
      validation_file: validation.read(),
      validation_share: parseValue(validationShare.control.value.trim() || "0"),
      suffix: name.control.value.trim() || null,
      budget_micros: toMicros(budget.control.value),
      method: { type: method.value, [method.value]: { ...reinforcement, hyperparameters: hyperparameters() } },
    };
  }

  async function audit() {
    const readBody = () => ({ grader: grader.read(), file: training.read(), environment: environment() });
    const result = await postUnlessChanged("/graders/audit", readBody);
    fill(auditBox, auditResult(result));
  }

  async function estimate() {
    const result = await postUnlessChanged("/fine_tuning/estimates", request);
    const high = result.high_micros > 1.1 * result.amount_micros ? roughMoney(result.high_micros) : null;
    const figures = {
      Cost: `about ${roughMoney(result.amount_micros)}`,
      "If every answer is cut off": high,
      Time: `about ${duration(result.seconds)}`,
      Steps: count(result.steps),
    };
    fill(
      estimateBox,
      facts(figures),
      result.notes.map((text) => note(text)),
    );
  }

  async function start() {
    location.hash = route`#/jobs/${(await send("POST", "/fine_tuning/jobs", request())).id}`;
  }

  const grading = panel(
    "Grader",
    environmentFields,
    grader,
    h("section", actionButton("Audit the grader", audit), auditBox),
    evaluationGrader,
  );
  function showMethod() {
    for (const control of [grading, schema, pauseOnAlarm, ...sampling]) control.hidden = supervised();
    for (const chooser of [training, validation]) chooser.refresh();
  }

  // Clear the estimate and the audit when their inputs change, since stale results would mislead.
  const oninput = (event) => {
    fill(estimateBox);
    if ([grader, training, environmentFields].some((part) => part.contains(event.target))) fill(auditBox);
  };
  return h(
    "div.steps",
    { oninput },
    heading("New job"),
    panel("Model", fields(field("Start from", model), field("Method", method), name)),
    panel("Data", training, validation, fields(validationShare)),
    grading,
    panel("Settings", fields(common, sampling, baseWeights, otherSettings, budget), schema, pauseOnAlarm),
    panel(
      "Estimate and start",
      estimateBox,
      h("div.buttons", actionButton("Estimate", estimate), actionButton("Start the job", start, { kind: "primary" })),
    ),
  );
}

/** Returns the environment for an OpenEnv server's URL or `endpoint:NAME`, or null if there is no address. */
function openEnvEnvironment(address, textAction) {
  if (!address) return null;
  const service = address.startsWith("endpoint:") ? { endpoint: address.replace("endpoint:", "") } : { url: address };
  return { type: "openenv", ...service, text_action: textAction || null };
}

/** Returns the `response_format` for the text of a JSON schema. One that is pasted whole is kept as it is. */
function responseFormat(text) {
  if (!text.trim()) return null;
  let schema;
  try {
    schema = JSON.parse(text);
  } catch (error) {
    throw new Error(`JSON schema: this is not JSON. ${error.message}`);
  }
  if (["json_schema", "json_object", "text"].includes(schema?.type)) return schema;
  return { type: "json_schema", json_schema: { name: "answer", schema } };
}

/** Parses a boolean or a number. Anything else stays text, for the server to accept or to refuse by name. */
function parseValue(text) {
  if (/^(true|false)$/i.test(text)) return text.toLowerCase() === "true";
  return Number.isFinite(Number(text)) ? Number(text) : text;
}

/** Posts the body that `read()` gives, and throws if the form has changed by the time that the answer arrives. */
async function postUnlessChanged(path, read) {
  const body = read();
  const result = await send("POST", path, body);
  if (JSON.stringify(body) !== JSON.stringify(read())) throw new Error("The form changed meanwhile. Try again.");
  return result;
}
