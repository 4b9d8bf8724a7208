// A job's Review page: browse its rollouts by step, mark them good or bad, and edit the grader in a side panel.

import { get, getUpTo, route, send, withQuery } from "../lib/api.js";
import { fill, h, redrawOnChange } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { chart } from "../components/chart.js";
import { actionButton, field, runAndShowError, select } from "../components/forms.js";
import { graderPanel } from "./grader_panel.js";
import { JobProgress, tasksOf } from "../jobs/job_progress.js";
import { groupPanels, rankedCards } from "./rollout_cards.js";
import { note } from "../components/widgets.js";

const SORTS = [
  ["groups", "Whole groups"],
  ["highest", "Highest scores"],
  ["lowest", "Lowest scores"],
];
const SPLITS = [
  ["training", "Training"],
  ["validation", "Validation"],
];
const PAGE_SIZE = 24;

export async function review({ id, query, signal }) {
  const progress = await JobProgress.follow(id, signal);
  if (!tasksOf(progress.job).length) throw new Error("Only a reinforcement job with a grader stores rollouts.");
  const task = () => tasksOf(progress.job).find((jobTask) => jobTask.name === filters.task) ?? tasksOf(progress.job)[0];
  // With no step chosen, whole groups come from the latest step, and the highest and lowest scores from all steps.
  let filters = { sort: "groups", split: "training", step: "", group: "", task: "", ...Object.fromEntries(query) };
  let rollouts = { data: [] };
  let pageCount = 1;
  let latestLoad = 0;
  let sidePanel;
  let sidePanelTask; // the task that `sidePanel` was built for, as JSON
  const header = h("div");
  const rolloutBox = h("div");
  const aside = h("aside");
  const markCount = h("span.note", { role: "status" });
  const marks = (await get(`${progress.path}/marks`)).data;
  const reviewState = {
    marks: new Map(marks.map((mark) => [mark.id, mark.label])),
    revised: {},
    open: ({ group, step, split }) => choose({ group, step, split, sort: "groups" }),
    async mark(rollout, label) {
      await send(label ? "PUT" : "DELETE", progress.path + route`/marks/${rollout.id}`, label && { label });
      if (label) reviewState.marks.set(rollout.id, label);
      else reviewState.marks.delete(rollout.id);
      draw();
    },
  };

  const showFilters = () =>
    Object.entries(controls).forEach(
      ([name, control]) => (control.value = name === "task" ? task().name : filters[name]),
    );
  const choose = (changes) => {
    filters = { ...filters, group: "", ...changes };
    showFilters();
    pageCount = 1;
    history.replaceState(null, "", withQuery(route`#/jobs/${id}/review`, filters));
    return runAndShowError(toolbar, () => Promise.all([load(), showSidePanel()]));
  };
  const choice = (name, options) => select(options, { onchange: (event) => choose({ [name]: event.target.value }) });
  const names = tasksOf(progress.job).map((jobTask) => jobTask.name);
  const controls = {
    step: h("input", { type: "number", min: 0, onchange: (event) => choose({ step: event.target.value }) }),
    sort: choice("sort", SORTS),
    split: choice("split", SPLITS),
    task: choice("task", names),
  };
  /** Returns the steps that have rollouts for the chosen task and split. */
  const steps = () => {
    const metric = filters.split === "training" ? "train_samples" : "valid_samples";
    return progress
      .metrics(task().name)
      .filter((data) => data[metric])
      .map((data) => data.step);
  };
  const shownStep = () => {
    if (filters.step !== "") return Number(filters.step);
    return filters.sort === "groups" ? rollouts.data[0]?.step : null;
  };
  const move = (direction) => {
    const from = shownStep() ?? Infinity;
    const step =
      direction < 0 ? steps().findLast((candidate) => candidate < from) : steps().find((candidate) => candidate > from);
    return step == null || choose({ step });
  };
  const nearest = (step) =>
    steps().reduce(
      (best, candidate) => (best === "" || Math.abs(candidate - step) < Math.abs(best - step) ? candidate : best),
      "",
    );
  const curve = chart("Rewards by step", { height: 130, onPick: (step) => choose({ step: nearest(step) }) });
  const toolbar = h(
    "section.panel",
    curve,
    h(
      "div.beside",
      field("Step", controls.step),
      actionButton("←", () => move(-1), { "aria-label": "Earlier step" }),
      actionButton("→", () => move(1), { "aria-label": "Later step" }),
      field("Show", controls.sort),
      field("Rollouts of", controls.split),
      names.length > 1 && field("Task", controls.task),
      h("button.plain.jump", { onclick: () => aside.querySelector("textarea")?.focus() }, "To the grader"),
      markCount,
    ),
  );

  async function load() {
    const thisLoad = ++latestLoad;
    // Fetch a multiple of the group's size, so that the last group on the page is whole.
    const size =
      filters.sort === "groups" && filters.split === "training" ? progress.job.hyperparameters.group_size : 1;
    const params = { ...filters, task: task().name, order: filters.step === "" ? "desc" : "asc" };
    const loaded = await getUpTo(pageCount * size * Math.ceil(PAGE_SIZE / size), `${progress.path}/rollouts`, params);
    if (thisLoad !== latestLoad) return; // a newer load has started
    rollouts = loaded;
    draw();
  }

  function showMore() {
    pageCount++;
    return load();
  }

  function draw() {
    controls.step.placeholder = filters.sort === "groups" ? "Latest" : "All";
    markCount.textContent = reviewState.marks.size
      ? `${plural(reviewState.marks.size, "mark")} for audits`
      : "Mark answers to use them in audits";
    fill(
      rolloutBox,
      filters.group &&
        note("This is one group. ", h("button.link", { onclick: () => choose({}) }, "Show its whole step")),
      rollouts.data.length
        ? (filters.sort === "groups" ? groupPanels : rankedCards)(rollouts.data, reviewState)
        : h("p.empty", emptyReason()),
      rollouts.more && h("section", actionButton("Show more", showMore)),
    );
    drawCurve();
  }

  function drawCurve() {
    curve.show({ ...progress.curves(undefined, task().name), chosen: shownStep() });
  }

  function emptyReason() {
    if (steps().length)
      return "No rollouts are stored for this step. Only the latest are kept, until some time after the job ends.";
    if (progress.job.finished_at && filters.split === "training") return "The job ended before its first step.";
    return filters.split === "training"
      ? "Rollouts appear when the first step ends."
      : "No validation has run. It needs a validation file or a validation share.";
  }

  /** Shows an edited grader's scores on the cards, and returns whether any of those rollouts is on screen. */
  function showRevised(scores) {
    const before = reviewState.revised;
    reviewState.revised = scores;
    if (Object.keys({ ...before, ...scores }).length) draw();
    return rollouts.data.some((rollout) => rollout.id in scores);
  }

  async function showSidePanel() {
    const taskJson = JSON.stringify(task());
    if (taskJson === sidePanelTask) return sidePanel.refresh();
    sidePanelTask = null;
    aside.replaceChildren(); // another task's grader must not be edited by mistake
    const newPanel = await graderPanel(progress, task(), {
      step: () => Number(filters.step),
      open: reviewState.open,
      showRevised,
    });
    if (taskJson !== JSON.stringify(task())) return;
    sidePanel = newPanel;
    sidePanelTask = taskJson;
    aside.replaceChildren(sidePanel);
  }

  showFilters();
  const showHeader = redrawOnChange(header, () => progress.header("Review"));
  // A new step extends the curve, but does not replace the rollouts that the user is reading.
  await progress.watch(async () => {
    const { status, paused_for, waiting_for, beat_start } = progress.job;
    showHeader([status, paused_for, waiting_for, beat_start]);
    await Promise.all([rollouts.data.length ? drawCurve() : load(), showSidePanel()]);
  });
  return [h("section", header), h("div.review", h("div", toolbar, rolloutBox), aside)];
}
