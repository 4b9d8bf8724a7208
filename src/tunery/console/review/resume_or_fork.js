// Continues training with the edits of all a job's graders: saves those that are ticked, then resumes or forks the job.

import { mayHaveBeenDone, route, send } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { poll } from "../lib/refresh.js";
import { mayChangeJob } from "../lib/session.js";
import { actionButton, confirmOrStop } from "../components/forms.js";
import { note } from "../components/widgets.js";
import { resumeJob } from "../jobs/job_changes.js";
import { forkPicker } from "./fork_picker.js";
import { GraderSaving } from "./grader_saving.js";

/**
 * Returns the controls for `drafts`, which has a draft for each task. `showTask(name)` puts a task on screen, and the
 * controls' `show(draft)` must be called with the draft that is on screen whenever it or the job has changed.
 */
export async function resumeOrFork(progress, drafts, { signal, showTask }) {
  const saving = new GraderSaving();
  const picker = forkPicker(progress);
  let shown;

  /** Runs `task` for a draft. If it fails, the draft is put on screen, so that the error can stand under its editor. */
  async function about(draft, task) {
    try {
      return await task();
    } catch (error) {
      if (draft !== shown && !signal.aborted) await showTask(draft.task.name);
      throw error;
    }
  }

  /** Returns each edit as it is now, since the user may go on typing while a request runs. */
  async function readEdits() {
    const edits = [];
    for (const draft of drafts.filter(({ edited }) => edited))
      edits.push({ draft, offer: saving.offer(draft), grader: await about(draft, () => draft.editor.read()) });
    requireOneEditPerName(edits);
    return edits;
  }

  async function validate(edits) {
    for (const { draft, grader } of edits)
      await about(draft, () => send("POST", "/fine_tuning/alpha/graders/validate", { grader }));
  }

  /** Saves the ticked edits, and returns the request's fields for all edits. `graders` has any others, by task. */
  async function graderFields(edits, graders = new Map()) {
    for (const edit of edits) graders.set(edit.draft.task.name, await about(edit.draft, () => saving.prepare(edit)));
    return graders.has(null) ? { grader: graders.get(null) } : { graders: Object.fromEntries(graders) };
  }

  /** Throws the server's refusal, with the task that it names on screen. */
  function refuse(error) {
    const faulty = drafts.find(({ task }) => `${error.param}.`.startsWith(`graders.${task.name}.`));
    return about(faulty ?? shown, () => Promise.reject(error));
  }

  async function resume() {
    const { job } = shown;
    const edits = await readEdits();
    const usesEdits = edits.length ? () => edits.every(({ draft }) => !draft.edited) : undefined;
    if (edits.some(({ offer }) => offer?.checked)) await validate(edits);
    await progress.refresh(); // a Resume that is out of date must not save a grader either
    if (usesEdits?.()) return; // an earlier press arrived, though its reply did not
    await requireCurrent(job, edits);
    const fields = await graderFields(edits);
    for (const { draft, grader } of edits) draft.update({ sent: grader });
    await resumeJob(progress, job, fields, usesEdits).catch((error) => {
      if (!mayHaveBeenDone(error)) for (const { draft } of edits) draft.update({ sent: null });
      return refuse(error);
    });
    for (const { draft } of edits) draft.accepted();
    for (const draft of drafts) draft.replaced = false;
  }

  /** Throws unless the job is still in the same pause, with graders that the user has seen. */
  async function requireCurrent({ grader_version: version, step }, edits) {
    const { status, grader_version: currentVersion, finished_at: finished } = shown.job;
    if (finished) throw new Error("The job has ended meanwhile, so it cannot be resumed. Fork it to go on.");
    if (status !== "paused") throw new Error("The job was resumed meanwhile, so this press changed nothing.");
    const { draft } = edits.find(({ draft }) => draft.conflicts) ?? {};
    const advice = "Read it above, and then press “Keep my edit” or “Use their grader”.";
    if (draft)
      await about(draft, () => Promise.reject(new Error(`Not resumed: the job has another grader. ${advice}`)));
    if (currentVersion !== version)
      throw new Error("Not resumed: someone changed a grader of this job meanwhile. Read it, and then press again.");
    if (shown.job.step !== step)
      throw new Error(`Not resumed: the job went on meanwhile, and has paused again at step ${shown.job.step}.`);
  }

  async function fork() {
    const step = picker.read();
    const edits = await readEdits();
    // The unedited graders are sent too, so that the fork has those that the question names, whatever the job has now.
    const graders = new Map(drafts.map(({ task }) => [task.name, task.grader]));
    const uses = drafts.map((draft) => (draft.task.name ? `${draft.task.name}: ` : "") + useOf(draft, saving));
    const list = drafts.length > 1 ? `these graders?\n${uses.join("\n")}` : `${uses[0]}?`;
    confirmOrStop(`Start a new job from step ${step}, with ${list}`);
    await validate(edits);
    const body = { step, ...(await graderFields(edits, graders)) };
    const forked = await send("POST", `${progress.path}/fork`, body).catch(refuse);
    for (const { draft } of edits) draft.update({ fork: forked.id });
    if (!signal.aborted) location.hash = route`#/jobs/${forked.id}`;
  }

  const [saveBox, summary] = [h("div"), h("div", { "aria-live": "polite" })];
  const showSave = redrawOnChange(saveBox, ({ offer }) => offer && saving.checkbox(shown, offer, () => show(shown)));
  const showSummary = redrawOnChange(summary, (uses) => uses && summaryOf(uses, showTask));
  const resumeButton = actionButton("Resume with this grader", resume, { kind: "primary" });
  const pauseNote = note("Pause the job to resume it with an edited grader.");

  function show(draft) {
    shown = draft;
    showSave({ task: draft.task.name, offer: saving.offer(draft) });
    const edited = drafts.filter(({ edited }) => edited);
    showSummary(drafts.length > 1 && edited.map((each) => [each.task.name, useOf(each, saving) + fateOf(each)]));
    const usesOthers = edited.some((each) => each !== draft);
    resumeButton.textContent = usesOthers ? "Resume with these graders" : "Resume with this grader";
    resumeButton.hidden = draft.job.status !== "paused" || !mayChangeJob(draft.job);
    pauseNote.hidden = !resumeButton.hidden || Boolean(draft.job.finished_at) || !mayChangeJob(draft.job);
  }

  const load = () => Promise.all([saving.refresh(drafts), picker.refresh()]);
  const refresh = async () => {
    await load();
    if (shown) show(shown);
  };
  await load();
  poll(signal, refresh, 3);
  const forkRow = h("div.beside", picker, actionButton("Fork", fork));
  return Object.assign(h("section.resume-or-fork", saveBox, summary, resumeButton, pauseNote, forkRow), { show });
}

/** Says which grader a task would go on with. */
function useOf(draft, saving) {
  if (!draft.edited) return `the unedited ${named(draft.task.grader)}`;
  const offer = saving.offer(draft);
  const saved = offer?.checked ? `, saved as the next version of ${offer.name}` : "";
  return `your edit of the ${named(draft.state.base)}${saved}`;
}

/** A grader that was given no name is called "grader", which would read badly after the same word. */
function named({ name }) {
  return name === "grader" ? name : `grader ${name}`;
}

function fateOf(draft) {
  if (draft.conflicts) return ". Someone has given this task another grader since.";
  return draft.passedOver ? ". The job was resumed without it." : "";
}

function summaryOf(uses, showTask) {
  if (!uses.length) return note("No task's grader is edited.");
  const item = ([task, use]) => h("li", h("button.link", { onclick: () => showTask(task) }, task), `: ${use}`);
  return [note("Edited tasks, which Resume and Fork use together:"), h("ul.edited-tasks", uses.map(item))];
}

function requireOneEditPerName(edits) {
  const ticked = edits.filter(({ offer }) => offer?.checked);
  for (const [name, rivals] of Map.groupBy(ticked, ({ offer }) => offer.name)) {
    if (new Set(rivals.map(({ grader }) => JSON.stringify(grader))).size === 1) continue;
    const tasks = rivals.map(({ draft }) => draft.task.name).join(" and ");
    throw new Error(`The edits for ${tasks} differ, and only one can be the next version of ${name}. Untick the rest.`);
  }
}
