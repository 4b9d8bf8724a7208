// Follows a job, and gives what its two pages both show of it.

import { get, getUpTo, keepFresh, route, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { draftOf } from "./grader_drafts.js";
import { words } from "../lib/format.js";
import { action } from "./forms.js";
import { badge, heading } from "./widgets.js";

const SCORES = {
  "Training reward": "train_mean_reward",
  "Evaluation score": "full_valid_evaluation_score",
  "Validation reward": "full_valid_mean_reward",
};
const LOSSES = { "Training loss": "train_loss", "Validation loss": "full_valid_loss" };
const PAUSES = {
  request: "You paused it.",
  review: "It has paused for you to review its rollouts.",
  budget: "It has spent its budget. Raise that to go on.",
  monthly_cap: "Your monthly cap has been reached.",
  payment: "A payment is due.",
  idle: "The trainer is idle. Its next step wakes it.",
};

export function jobName(job) {
  return job.user_provided_suffix || job.id;
}

/** A trainer's job, which has no file, goes on for as long as it is sent steps. */
export function plannedSteps(job) {
  return job.training_file === "" ? null : job.total_steps;
}

/** Each has a `grader` and a `training_file`. A job that has no grader has none. */
export function tasksOf(job) {
  const method = job.method.reinforcement;
  return method ? (method.tasks ?? [{ ...method, name: null, training_file: job.training_file }]) : [];
}

export class Progress {
  events = [];
  #ended = false;
  #listeners = [];
  #reading = Promise.resolve();

  static async follow(id, signal) {
    const progress = Object.assign(new Progress(), { path: route`/fine_tuning/jobs/${id}` });
    await progress.refresh();
    keepFresh(signal, () => progress.#ended || progress.refresh());
    return progress;
  }

  /** One at a time, or two would both add the same events. */
  refresh() {
    const read = async () => {
      this.job = await get(this.path);
      const since = { order: "asc", after: this.events.at(-1)?.id };
      this.events = this.events.concat((await getUpTo(Infinity, `${this.path}/events`, since, 1000)).data);
      await Promise.all(this.#listeners.map((listener) => listener()));
      this.#ended = Boolean(this.job.finished_at);
    };
    return (this.#reading = this.#reading.then(read, read));
  }

  /** Now, and after each refresh. */
  async watch(listener) {
    this.#listeners.push(listener);
    await listener();
  }

  async change(verb, body) {
    await send("POST", `${this.path}/${verb}`, body);
    await this.refresh();
  }

  metrics(task) {
    const all = this.events.filter((event) => event.type === "metrics").map((event) => event.data);
    return task ? all.map((data) => ({ ...data.tasks?.[task], step: data.step })) : all;
  }

  alarms(task) {
    return this.events.filter(({ data }) => data.alarm && (!task || data.task === task));
  }

  /** What a chart takes. `readers` maps each line's name to a metric's, or to a function of a step's metrics. */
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

  /** Its name, status and controls, and why it is not moving. */
  header(current) {
    const { job } = this;
    const tab = (name, href) => h("a", { href, "aria-current": name === current && "page" }, name);
    const live = !job.finished_at;
    const paused = job.status === "paused";
    const reason = PAUSES[job.paused_for] ?? `An alarm paused it: ${words(job.paused_for ?? "")}.`;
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
          live && !job.paused_for && action("Pause", () => this.change("pause")),
          paused && current !== "Review" && action("Resume", () => this.change("resume"), { question }),
          live &&
            action("Cancel job", () => this.change("cancel"), { question: "Cancel this job? It cannot be resumed." }),
        ),
      ),
      job.error && h("p.notice.bad", job.error.message),
      job.waiting_for && h("p.notice", `Waiting for ${job.waiting_for}.`),
      job.paused_for && h("p.notice.warn", paused ? reason : "It pauses when this step ends."),
    ];
  }
}
