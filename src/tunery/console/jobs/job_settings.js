// The Settings panel of a job's Progress page: what the job was started with, and its budget.

import { get, route, send } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { asText, money, toMicros } from "../lib/format.js";
import { may, mayChangeJob, session } from "../lib/session.js";
import { HYPERPARAMETER_LABELS } from "../lib/wording.js";
import { actorName } from "../components/actors.js";
import { dollarInput, form } from "../components/forms.js";
import { textBlock } from "../components/transcript.js";
import { code, facts, note, panel } from "../components/widgets.js";
import { graderAddress, savedOrigin } from "../graders/grader_view.js";
import { tasksOf } from "./job_progress.js";

/** Returns the panel, which keeps itself up to date. */
export async function settingsPanel(progress) {
  const about = h("div");
  const fileLinks = await linksToFiles(progress.job);
  const show = redrawOnChange(about, () => settings(progress.job, fileLinks));
  await progress.watch(() => show([progress.job.fine_tuned_model, progress.job.grader_version, progress.job.gpus]));
  return panel("Settings", about, await budgetSection(progress));
}

/** Returns the parts of the job that each have their own files: its named tasks, or else the whole job. */
function partsOf(job) {
  return job.method.reinforcement?.tasks ?? [{ ...job, ...job.method.reinforcement, name: null }];
}

/** Returns a function that links to one of the job's files by its name, or says that it has been deleted. */
async function linksToFiles(job) {
  const ids = new Set(partsOf(job).flatMap((part) => [part.training_file, part.validation_file].filter(Boolean)));
  const read = (id) => get(route`/files/${id}`).catch((error) => ({ filename: id, deleted: error.status === 404 }));
  const files = new Map(await Promise.all([...ids].map(async (id) => [id, await read(id)])));
  return (id) => {
    if (!id) return null;
    const { filename, deleted } = files.get(id);
    return deleted ? [code(id), " (deleted)"] : h("a", { href: route`#/files/${id}` }, filename);
  };
}

/** Returns a grader's name, with a link to the version that the job used if it is a copy of a saved grader. */
function graderLink(grader) {
  const saved = savedOrigin(grader);
  return saved ? h("a", { href: graderAddress(saved.name, saved.version) }, grader.name) : grader?.name;
}

function settings(job, fileLink) {
  const link = (id) => id && h("a", { href: route`#/jobs/${id}` }, code(id));
  const hyperparameters = Object.entries(job.hyperparameters)
    .filter(([, value]) => value != null)
    .map(([name, value]) => [HYPERPARAMETER_LABELS[name] ?? name, asText(value)]);
  const inputs = (part) =>
    [
      ["Training data", fileLink(part.training_file)],
      ["Validation data", fileLink(part.validation_file)],
      ["Grader", graderLink(part.grader)],
      ["Evaluation grader", graderLink(part.evaluation_grader)],
    ].map(([label, value]) => [part.name ? `${label} of ${part.name}` : label, value]);
  return [
    facts({
      Job: code(job.id),
      "Started by": actorName(job.created_by),
      "Started from": code(job.model),
      "Base weights": job.hyperparameters.base_bits && `${job.hyperparameters.base_bits} bits`,
      Compute: job.compute === "dedicated" ? "Dedicated" : "Shared pool",
      GPUs: job.gpus > 1 ? job.gpus : null,
      "Forked from": link(job.forked_from),
      ...Object.fromEntries(partsOf(job).flatMap(inputs)),
      "Validation share": job.validation_share,
      Result: job.fine_tuned_model && code(job.fine_tuned_model),
    }),
    h("details", h("summary", "Hyperparameters"), facts(hyperparameters)),
    tasksOf(job)
      .filter((task) => task.response_format)
      .map(responseFormat),
  ];
}

function responseFormat(task) {
  return h(
    "details",
    h("summary", task.name ? `Response format of ${task.name}` : "Response format"),
    note("The answers are held to this. Send it as the response_format when you call or evaluate the model."),
    textBlock(JSON.stringify(task.response_format, null, 2)),
  );
}

/** A train key cannot raise the budget that another key's job is spending, so it is offered no form for that. */
function maySetBudget(job) {
  const isOwn = job.created_by?.key_id === session.signedIn.key_id;
  return mayChangeJob(job) && (may("full") || isOwn || job.status === "paused" || job.budget_micros == null);
}

/** Returns the job's budget in words, and a form that follows it until the user types another. */
async function budgetSection(progress) {
  const status = h("p.note", { role: "status" });
  const showStatus = redrawOnChange(status, (micros) =>
    micros == null ? "The job has no budget." : `The job pauses once it has cost ${money(micros)}.`,
  );
  const dollars = ({ budget_micros: micros }) => (micros == null ? "" : String(micros / 1e6));
  const save = async ({ budget }, edits) => {
    // A figure that the user did not type may be out of date, so it is never sent.
    if ("budget" in edits) await send("PATCH", progress.path, { budget_micros: toMicros(budget) });
    await progress.refresh();
  };
  const attributes = { value: dollars(progress.job), placeholder: "None", "data-param": "budget_micros" };
  const field = dollarInput("Budget in dollars", "budget", attributes);
  const budgetForm = form({ button: "Set budget", draft: `budget of ${progress.job.id}` }, save, field);
  await progress.watch(() => {
    const { job } = progress;
    showStatus(job.budget_micros);
    status.hidden = Boolean(job.finished_at);
    budgetForm.hidden = (status.hidden || !maySetBudget(job)) && !budgetForm.querySelector(".problem");
    budgetForm.draft.follow({ budget: dollars(job) });
  });
  return h("div", may("train") && !progress.job.finished_at && budgetForm, status);
}
