// The pages that list jobs: a tenant's Jobs page, and the operator's Queue.

import { get, route } from "../lib/api.js";
import { poll } from "../lib/refresh.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { count, roughMoney, time } from "../lib/format.js";
import { may } from "../lib/session.js";
import { pauseCause } from "./job_header.js";
import { jobName, plannedSteps } from "./job_progress.js";
import { actorName } from "../components/actors.js";
import { badge, code, heading, note, pagedList, panel, table } from "../components/widgets.js";

const STATE_COLUMNS = {
  Status: (job) => [
    badge(job.status),
    job.paused_for && note(job.status === "paused" ? pauseCause(job) : `pausing ${pauseCause(job)}`),
    job.waiting_for && note(`waiting for ${job.waiting_for}`),
  ],
  Step: (job) => (plannedSteps(job) ? `${count(job.step)} of ${count(job.total_steps)}` : count(job.step)),
  Created: (job) => time(job.created_at),
};

export async function jobs({ signal }) {
  const columns = {
    Job: (job) => jobLink(job, jobName(job)),
    Method: (job) => (job.forked_from ? `${job.method.type}, forked` : job.method.type),
    Model: (job) => code(job.model),
    ...STATE_COLUMNS,
    Status: (job) => [STATE_COLUMNS.Status(job), job.error && note(jobLink(job, "See why"))],
    "Started by": (job) => actorName(job.created_by),
    Cost: (job) => roughMoney(job.spent_micros),
  };
  const invitation = [h("a", { href: "#/jobs/new" }, "Start one"), " from a file of prompts and a grader."];
  const empty = ["No jobs yet. ", may("train") && invitation];
  const list = await pagedList(signal, "/fine_tuning/jobs", (items) => table(columns, items, empty));
  const newJob = may("train") && h("a.button.primary", { href: "#/jobs/new" }, "New job");
  return [heading("Jobs", h("div.buttons", newJob)), panel("", list)];
}

function jobLink(job, text) {
  return h("a", { href: route`#/jobs/${job.id}` }, text);
}

export async function queue({ signal }) {
  const columns = {
    Job: (job) => code(job.id),
    Tenant: (job) => job.tenant,
    Model: (job) => code(job.base_model),
    ...STATE_COLUMNS,
  };
  const list = h("div");
  const show = redrawOnChange(list, ({ data, has_more }) => [
    table(columns, data, "No job is running, waiting or paused."),
    has_more && note(`These are the first ${data.length}.`),
  ]);
  const refresh = async () => show(await get("/admin/queue", { limit: 200 }));
  await refresh();
  poll(signal, refresh);
  return [heading("Queue"), panel("", list)];
}
