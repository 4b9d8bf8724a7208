// The Settings panel of a job's Progress page: what the job was started with, and its budget.

import { get, route, send } from "../lib/api.js";
import { fill, h, redrawOnChange } from "../lib/dom.js";
import { asText, money, toMicros } from "../lib/format.js";
import { may, mayChangeJob, session } from "../lib/session.js";
import { actorName } from "../components/actors.js";
import { dollarInput, form } from "../components/forms.js";
import { textBlock } from "../components/transcript.js";
import { code, facts, note, panel } from "../components/widgets.js";
import { tasksOf } from "./job_progress.js";

/** Returns the panel, which keeps itself up to date. */
export async function settingsPanel(progress) {
  const about = h("div");
  const fileLinks = await linksToFiles(progress.job);
  const show = redrawOnChange(about, () => settings(progress.job, fileLinks));
  await progress.watch(() => show([progress.job.fine_tuned_model, progress.job.grader_version]));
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

/** Returns a grader's name. The copy of a saved grader is named "name@version", and links to that grader. */
function graderLink(grader) {
  const [, savedName] = grader?.name.match(/^([\w.-]+)@\d+$/) ?? [];
  return savedName ? h("a", { href: route`#/graders/${savedName}` }, grader.name) : grader?.name;
}

function settings(job, fileLink) {
  const link = (id) => id && h("a", { href: route`#/jobs/${id}` }, code(id));
  const hyperparameters = Object.entries(job.hyperparameters).filter(([, value]) => value != null);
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
      "Forked from": link(job.forked_from),
      ...Object.fromEntries(partsOf(job).flatMap(inputs)),
      "Validation share": job.validation_share,
      Result: job.fine_tuned_model && code(job.fine_tuned_model),
    }),
    h("details", h("summary", "Hyperparameters"), facts(hyperparameters.map(([name, value]) => [name, asText(value)]))),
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
  const formBox = h("div");
  const node = h("div", formBox, status);
  const showStatus = redrawOnChange(status, (micros) =>
    micros == null ? "The job has no budget." : `The job pauses once it has cost ${money(micros)}.`,
  );
  let shownMicros; // the budget that the form starts from
  const save = async ({ budget }, edits) => {
    // A figure that the user did not type may be out of date, so it is never sent.
    if ("budget" in edits)
      shownMicros = (await send("PATCH", progress.path, { budget_micros: toMicros(budget) })).budget_micros;
    await progress.refresh();
  };
  await progress.watch(() => {
    const { id, budget_micros: micros, finished_at: finished } = progress.job;
    showStatus(micros);
    status.hidden = Boolean(finished);
    formBox.hidden = (Boolean(finished) || !maySetBudget(progress.job)) && !formBox.querySelector(".problem");
    if (micros === shownMicros || finished || !may("train")) return;
    shownMicros = micros;
    const attributes = {
      value: micros == null ? "" : micros / 1e6,
      placeholder: "None",
      "data-param": "budget_micros",
    };
    const field = dollarInput("Budget in dollars", "budget", attributes);
    fill(formBox, form({ button: "Set budget", draft: `budget of ${id}` }, save, field));
  });
  return node;
}
