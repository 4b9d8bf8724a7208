// The top of a job's pages: its name, status, tabs and buttons, and why it is not running.

import { route, send } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { humanize } from "../lib/format.js";
import { may, mayChangeJob } from "../lib/session.js";
import { actionButton, confirmOrStop } from "../components/forms.js";
import { clearErrors } from "../components/problems.js";
import { badge, heading, notice } from "../components/widgets.js";
import { draftOf } from "../review/grader_drafts.js";
import { evidenceLink } from "./alarms.js";
import { jobName, tasksOf } from "./job_progress.js";

// For each value of `paused_for` that is not an alarm: its words in a list, and its explanation on the job's page.
const PAUSES = {
  request: ["on request", "You paused this job."],
  review: ["for review", "The job has paused for you to review its rollouts."],
  budget: ["at its budget", "The job has spent its budget. Raise the budget to resume it."],
  monthly_cap: ["at a monthly cap", "A monthly cap paused this job. Resume it once the cap is raised, or next month."],
  payment: ["for a payment", "The job paused because a payment was due. Resume it once that is paid."],
  storage: ["at the storage quota", "Your storage quota paused this job. Delete something, and then resume the job."],
  idle: ["while idle", "The trainer is idle. Its next step wakes it."],
};
const REMEDIES = { monthly_cap: ["Usage", "Keys"], payment: ["Usage"], storage: ["Storage"] };

export function pauseCause(job) {
  return PAUSES[job.paused_for]?.[0] ?? `for an alarm: ${humanize(job.paused_for)}`;
}

/** Returns the header, which keeps itself up to date. `current` names the open tab. */
export async function jobHeader(progress, current) {
  const content = h("div");
  const node = h("section", content);
  const show = redrawOnChange(content, () => {
    clearErrors(node); // a refusal was about the state that the job has now left
    return [titleBar(progress, current), notices(progress)];
  });
  await progress.watch(() => {
    const { job } = progress;
    const pause = job.paused_for && [job.paused_for, job.step, progress.alarms().length, hasBudgetLeft(job)];
    show([job.status, pause, job.waiting_for, job.beat_start, job.budget_micros, job.grader_version]);
  });
  return node;
}

function titleBar(progress, current) {
  const { job } = progress;
  const tab = (name, href) => h("a", { href, "aria-current": name === current && "page" }, name);
  const tabs = [
    tab("Progress", route`#/jobs/${job.id}`),
    tab("Review", route`#/jobs/${job.id}/review`),
    tab("Marks", route`#/jobs/${job.id}/marks`),
  ];
  return heading(
    jobName(job),
    badge(job.status),
    job.method.reinforcement && h("nav.tabs", { "aria-label": "Job" }, tabs),
    may("train") && h("div.buttons", buttons(progress, current)),
  );
}

function buttons(progress, current) {
  const { job } = progress;
  const changeable = !job.finished_at && mayChangeJob(job);
  const resumable = changeable && job.status === "paused" && current !== "Review";
  const idle = job.paused_for === "idle";
  const question = `Cancel this job, ${jobName(job)}? It cannot be resumed.`;
  return [
    changeable &&
      (!job.paused_for || idle) &&
      actionButton("Pause", () => change(progress, "pause", (now) => now.paused_for && now.paused_for !== "idle")),
    resumable && !idle && actionButton("Resume", () => resume(progress, job)),
    changeable &&
      actionButton("Cancel job", () => change(progress, "cancel", (now) => now.status === "cancelled"), { question }),
    h("a.button", { href: route`#/jobs/new?from=${job.id}` }, "Edit and start again"),
  ];
}

/** Ends the pause that `job` describes, and no later one. */
function resume(progress, job) {
  if (tasksOf(job).some((task) => draftOf(job, task).edited))
    confirmOrStop("Resume with the old grader? Your edit is on the Review tab.");
  const expected = { expected_step: job.step, expected_grader_version: job.grader_version };
  return change(progress, "resume", (now) => now.status !== "paused" || now.step !== job.step, expected);
}

/** Asks for a change, and shows the job as it then is. A lost reply is no failure if `isDone` holds for that job. */
async function change(progress, verb, isDone, body) {
  const error = await send("POST", `${progress.path}/${verb}`, body).then(
    () => null,
    (failure) => failure,
  );
  await progress.refresh().catch(() => {}); // polling reports an outage
  if (error && !(error.status === 0 && isDone(progress.job))) throw error;
}

function notices(progress) {
  const { job } = progress;
  const verb = job.finished_at ? "beat" : "has yet beaten";
  return [
    notice("bad", job.error?.message),
    job.beat_start === false && notice("warn", `In validation, no checkpoint ${verb} the starting model.`),
    job.waiting_for && h("p.notice", `Waiting for ${job.waiting_for}.`),
    job.paused_for &&
      h("p.notice.warn", job.status === "paused" ? pauseReason(progress) : "The job will pause when this step ends."),
  ];
}

function pauseReason(progress) {
  const { job } = progress;
  if (job.paused_for === "budget" && hasBudgetLeft(job)) return "The job paused at its old budget, and can be resumed.";
  const link = (page) =>
    (page !== "Keys" || may("full")) && [" ", h("a", { href: `#/${page.toLowerCase()}` }, `Open ${page}`)];
  if (PAUSES[job.paused_for]) return [PAUSES[job.paused_for][1], REMEDIES[job.paused_for]?.map(link)];
  const alarm = progress.alarms().findLast(({ data }) => data.alarm === job.paused_for);
  return [`An alarm paused this job: ${humanize(job.paused_for)}. `, alarm && evidenceLink(job.id, alarm, "See why")];
}

function hasBudgetLeft(job) {
  return job.budget_micros == null || job.budget_micros > job.spent_micros;
}
