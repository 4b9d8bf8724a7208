// Keeps a job's marks up to date. A mark labels a rollout good or bad, as an example for audits.

import { get, route, send, unlessMissing } from "../lib/api.js";
import { same } from "../lib/comparing.js";
import { latestOnly, poll } from "../lib/refresh.js";

export class JobMarks {
  all = []; // newest first, with those of the jobs that this one was forked from
  labels = new Map(); // by rollout id
  onChange = () => {};

  static async follow(jobId, signal) {
    const marks = new JobMarks(route`/fine_tuning/jobs/${jobId}/marks`);
    await marks.refresh();
    poll(signal, marks.refresh, 3);
    return marks;
  }

  constructor(path) {
    this.path = path;
    this.refresh = latestOnly(
      () => get(path),
      ({ data }) => {
        if (same(data, this.all)) return;
        this.all = data;
        this.labels.clear();
        for (const { id, label } of data) this.labels.set(id, label);
        this.onChange();
      },
    );
  }

  /** Gives rollouts a label, or removes their marks if it is null. A mark that has already gone is no failure. */
  async set(rollouts, label) {
    for (const rollout of rollouts) {
      const path = this.path + route`/${rollout.id}`;
      if (label) await send("PUT", path, { label });
      else await send("DELETE", path).catch(unlessMissing);
    }
    await this.refresh();
  }

  /** Returns a value that changes whenever the marks do: those of one task, if `task` is its name. */
  summary(task) {
    return this.all.filter((mark) => !task || mark.task === task).map(({ id, label }) => [id, label]);
  }
}
