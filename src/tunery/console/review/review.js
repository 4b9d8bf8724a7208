// A job's Review page: browse its rollouts by step, mark them good or bad, and edit the grader in a side panel.

import { get, route, send } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { latestOnly, poll } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { jobHeader } from "../jobs/job_header.js";
import { JobProgress, tasksOf } from "../jobs/job_progress.js";
import { graderPanel } from "./grader_panel.js";
import { rolloutBrowser } from "./rollout_browser.js";
import { showMarks } from "./rollout_cards.js";

const MARKS_SECONDS = 5;

export async function review({ id, query, signal }) {
  const place = history.state ?? {};
  const progress = await JobProgress.follow(id, signal);
  if (!tasksOf(progress.job).length) throw new Error("Only a reinforcement job with a grader stores rollouts.");
  let sidePanel;
  let sidePanelTask; // the task that `sidePanel` was built for, as JSON
  const aside = h("aside");
  const marks = new Map(); // each marked rollout's label, by id
  const markCount = h("span.note", { role: "status" });
  const showMarkCount = redrawOnChange(markCount, (size) =>
    size ? `${plural(size, "mark")} for audits` : may("train") && "Mark answers to use them in audits",
  );
  const jump = h("button.plain.jump", { onclick: () => aside.querySelector("textarea")?.focus() }, "To the grader");
  const browser = rolloutBrowser(progress, {
    query,
    signal,
    marking: { marks, mark },
    extras: [jump, markCount],
    onChoice: showSidePanel,
  });
  const loadMarks = latestOnly(
    () => get(`${progress.path}/marks`),
    ({ data }) => {
      marks.clear();
      for (const { id: rolloutId, label } of data) marks.set(rolloutId, label);
      showMarkCount(marks.size);
      showMarks(browser);
    },
  );

  /** Gives rollouts a label, or removes their marks if it is null. A mark that has already gone is no failure. */
  async function mark(rollouts, label) {
    for (const rollout of rollouts) {
      const path = progress.path + route`/marks/${rollout.id}`;
      if (label) await send("PUT", path, { label });
      else await send("DELETE", path).catch((error) => error.status === 404 || Promise.reject(error));
    }
    await loadMarks();
  }

  async function showSidePanel() {
    const { task } = browser.view;
    const taskJson = JSON.stringify(task());
    if (taskJson === sidePanelTask) return sidePanel.refresh();
    sidePanelTask = null;
    aside.replaceChildren(); // another task's grader must not be edited by mistake
    const newPanel = await graderPanel(progress, task(), browser.view);
    if (taskJson !== JSON.stringify(task())) return;
    sidePanel = newPanel;
    sidePanelTask = taskJson;
    aside.replaceChildren(sidePanel);
  }

  const header = await jobHeader(progress, "Review");
  await Promise.all([loadMarks(), progress.watch(() => Promise.all([browser.refresh(), showSidePanel()]))]);
  poll(signal, loadMarks, MARKS_SECONDS);
  requestAnimationFrame(() => signal.aborted || browser.restorePlace(place)); // by then the page is on screen
  return [header, h("div.review", browser, aside)];
}
