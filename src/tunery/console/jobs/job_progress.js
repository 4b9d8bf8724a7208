// Keeps a job and its events up to date, and builds the header and curves that its Progress and Review pages share.

import { get, getUpTo, route, send } from "../lib/api.js";
import { poll } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { h } from "../lib/dom.js";
import { humanize } from "../lib/format.js";
import { actionButton } from "../components/forms.js";
import { draftOf } from "../review/grader_drafts.js";
import { badge, heading } from "../components/widgets.js";

const SCORES = {
  "Training reward": "train_mean_reward",
  "Evaluation score": "full_valid_evaluation_score",
  "Validation reward": "full_valid_mean_reward",
};
const LOSSES = { "Training loss": "train_loss", "Validation loss": "full_valid_loss" };
const PAUSE_REASONS = {
  request: "You paused this job.",
  review: "The job has paused for you to review its rollouts.",
  budget: "The job has spent its budget. Raise the budget to resume it.",
  monthly_cap: "Your monthly cap has been reached. Resume the job once the cap is raised, or next month.",
  payment: "A payment is due. Resume the job once it is paid.",
  storage: "Your storage quota is used up. Delete something under Storage, and then resume the job.",
  idle: "The trainer is idle. Its next step wakes it.",
};

export function jobName(job) {
  return job.user_provided_suffix || job.id;
}

/** Returns the job's total steps, or null for a trainer's job, which has no file and runs while it is sent steps. */
export function plannedSteps(job) {
  return job.training_file === "" ? null : job.total_steps;
}

/** Returns a job's tasks, each with a `grader` and a `training_file`. A job with no grader has no tasks. */
export function tasksOf(job) {
  const method = job.method.reinforcement;
  return method ? (method.tasks ?? [{ ...method, name: null, training_file: job.training_file }]) : [];
}

export class JobProgress {
  events = [];
  #ended = false;
  #listeners = [];
  #reading = Promise.resolve();

  static async follow(id, signal) {
    const progress = Object.assign(new JobProgress(), { path: route`/fine_tuning/jobs/${id}` });
    await progress.refresh();
    poll(signal, () => progress.#ended || progress.refresh());
    return progress;
  }

  /** Fetches the job and its new events. Calls are queued, or two at once would both add the same events. */
  refresh() {
    const read = async () => {
      this.job = await get(this.path);
      const since = { order: "asc", after: this.events.at(-1)?.id };
      for (const event of (await getUpTo(Infinity, `${this.path}/events`, since, 1000)).data) {
        const discardedFrom = event.data.discarded_from_step;
        if (discardedFrom) this.events = this.events.filter(({ data }) => !(data.step >= discardedFrom));
        this.events.push(event);
      }
      await Promise.all(this.#listeners.map((listener) => listener()));
      this.#ended = Boolean(this.job.finished_at);
    };
    return (this.#reading = this.#reading.then(read, read));
  }

  /** Calls `listener` now, and after each refresh. */
  async watch(listener) {
    this.#listeners.push(listener);
    await listener();
  }

  /** Pauses, resumes or cancels the job, as `verb` says. */
  async change(verb, body) {
    await send("POST", `${this.path}/${verb}`, body);
    await this.refresh();
  }

  /** Returns the metrics of each step so far: those of the named task, or the whole job's if `task` is null. */
  metrics(task) {
    const all = this.events.filter((event) => event.type === "metrics").map((event) => event.data);
    return task ? all.map((data) => ({ ...data.tasks?.[task], step: data.step })) : all;
  }

  alarms(task) {
    return this.events.filter(({ data }) => data.alarm && (!task || data.task === task));
  }

  /** Returns a chart's data. `readers` maps each line's name to a metric's name, or to a function of the metrics. */
  curves(readers = this.job.method.type === "supervised" ? LOSSES : SCORES, task = null) {
    const metrics = this.metrics(task);
    const series = Object.entries(readers).map(([name, reader]) => {
      const read = typeof reader === "string" ? (data) => data[reader] : reader;
      return {
        name,
        points: metrics.map((data) => [data.step, read(data)]).filter(([, value]) => Number.isFinite(value)),
      };
    });
    const alarms = this.alarms(task).map(({ data }) => ({ step: data.step, alarm: data.alarm }));
    return { series, alarms, last: this.job.step };
  }

  /** Returns the job's name, status, tabs and buttons, and why it is not running. `current` names the open tab. */
  header(current) {
    const { job } = this;
    const tab = (name, href) => h("a", { href, "aria-current": name === current && "page" }, name);
    const live = !job.finished_at;
    const paused = job.status === "paused";
    const idle = job.paused_for === "idle";
    const reason = PAUSE_REASONS[job.paused_for] ?? `An alarm paused this job: ${humanize(job.paused_for ?? "")}.`;
    const question =
      tasksOf(job).some((task) => draftOf(job, task).edited) &&
      "Resume with the old grader? Your edit is on the Review tab.";
    return [
      heading(
        jobName(job),
        badge(job.status),
        job.method.reinforcement &&
          h(
            "nav.tabs",
            { "aria-label": "Job" },
            tab("Progress", route`#/jobs/${job.id}`),
            tab("Review", route`#/jobs/${job.id}/review`),
          ),
        h(
          "div.buttons",
          live && (!job.paused_for || idle) && actionButton("Pause", () => this.change("pause")),
          paused && !idle && current !== "Review" && actionButton("Resume", () => this.change("resume"), { question }),
          live &&
            actionButton("Cancel job", () => this.change("cancel"), {
              question: "Cancel this job? It cannot be resumed.",
            }),
          may("train") && h("a.button", { href: route`#/jobs/new?from=${job.id}` }, "Edit and start again"),
        ),
      ),
      job.error && h("p.notice.bad", job.error.message),
      job.beat_start === false &&
        h("p.notice.warn", `In validation, no checkpoint ${live ? "has yet beaten" : "beat"} the starting model.`),
      job.waiting_for && h("p.notice", `Waiting for ${job.waiting_for}.`),
      job.paused_for && h("p.notice.warn", paused ? reason : "The job will pause when this step ends."),
    ];
  }
}
