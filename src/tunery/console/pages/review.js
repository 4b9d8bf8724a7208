// The review screen: which rollouts are on show, and the marks on them.

import { get, getUpTo, route, send, withQuery } from "../lib/api.js";
import { chart } from "../components/chart.js";
import { fill, h, redrawing } from "../lib/dom.js";
import { several } from "../lib/format.js";
import { action, attempt, field, select } from "../components/forms.js";
import { Progress, tasksOf } from "../components/job_progress.js";
import { revision } from "../components/grader_panel.js";
import { groups, ranking } from "../components/rollout_cards.js";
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
const AT_ONCE = 24;

export async function review({ id, query, signal }) {
  const progress = await Progress.follow(id, signal);
  if (!tasksOf(progress.job).length) throw new Error("Only a reinforcement job with a grader stores rollouts.");
  const task = () => tasksOf(progress.job).find((each) => each.name === wanted.task) ?? tasksOf(progress.job)[0];
  // With no step, groups come from the latest, and the highest and lowest from all.
  let wanted = { sort: "groups", split: "training", step: "", group: "", task: "", ...Object.fromEntries(query) };
  let [found, pages, asked, side, sideFor] = [{ data: [] }, 1, 0];
  const [header, shown, aside, tally] = [h("div"), h("div"), h("aside"), h("span.note", { role: "status" })];
  const marked = (await get(`${progress.path}/marks`)).data;
  const reviewing = {
    marks: new Map(marked.map((each) => [each.id, each.label])),
    revised: {},
    open: ({ group, step, split }) => choose({ group, step, split, sort: "groups" }),
    async mark(rollout, label) {
      await send(label ? "PUT" : "DELETE", progress.path + route`/marks/${rollout.id}`, label && { label });
      label ? reviewing.marks.set(rollout.id, label) : reviewing.marks.delete(rollout.id);
      draw();
    },
  };

  const showWanted = () =>
    Object.entries(controls).forEach(
      ([name, control]) => (control.value = name === "task" ? task().name : wanted[name]),
    );
  const choose = (changes) => {
    wanted = { ...wanted, group: "", ...changes };
    showWanted();
    pages = 1;
    history.replaceState(null, "", withQuery(route`#/jobs/${id}/review`, wanted));
    return attempt(toolbar, () => Promise.all([load(), showSide()]));
  };
  const choice = (name, options) => select(options, { onchange: (event) => choose({ [name]: event.target.value }) });
  const names = tasksOf(progress.job).map((each) => each.name);
  const controls = {
    step: h("input", { type: "number", min: 0, onchange: (event) => choose({ step: event.target.value }) }),
    sort: choice("sort", SORTS),
    split: choice("split", SPLITS),
    task: choice("task", names),
  };
  const steps = () => {
    const metric = wanted.split === "training" ? "train_samples" : "valid_samples";
    return progress
      .metrics(task().name)
      .filter((data) => data[metric])
      .map((data) => data.step);
  };
  const onShow = () =>
    wanted.step !== "" ? Number(wanted.step) : wanted.sort === "groups" ? found.data[0]?.step : null;
  const move = (by) => {
    const from = onShow() ?? Infinity;
    const step = by < 0 ? steps().findLast((each) => each < from) : steps().find((each) => each > from);
    return step == null || choose({ step });
  };
  const nearest = (step) =>
    steps().reduce((best, each) => (best === "" || Math.abs(each - step) < Math.abs(best - step) ? each : best), "");
  const curve = chart("Rewards by step", { height: 130, onPick: (step) => choose({ step: nearest(step) }) });
  const toolbar = h(
    "section.panel",
    curve,
    h(
      "div.beside",
      field("Step", controls.step),
      action("←", () => move(-1), { "aria-label": "Earlier step" }),
      action("→", () => move(1), { "aria-label": "Later step" }),
      field("Show", controls.sort),
      field("Rollouts of", controls.split),
      names.length > 1 && field("Task", controls.task),
      h("button.plain.jump", { onclick: () => aside.querySelector("textarea")?.focus() }, "To the grader"),
      tally,
    ),
  );

  async function load() {
    const turn = ++asked;
    const size = wanted.sort === "groups" && wanted.split === "training" ? progress.job.hyperparameters.group_size : 1;
    const which = { ...wanted, task: task().name, order: wanted.step === "" ? "desc" : "asc" };
    const loaded = await getUpTo(pages * size * Math.ceil(AT_ONCE / size), `${progress.path}/rollouts`, which);
    if (turn !== asked) return;
    found = loaded;
    draw();
  }

  function draw() {
    controls.step.placeholder = wanted.sort === "groups" ? "Latest" : "All";
    tally.textContent = reviewing.marks.size
      ? `${several(reviewing.marks.size, "mark")} for audits`
      : "Mark answers to audit with them";
    fill(
      shown,
      wanted.group &&
        note("This is one group. ", h("button.link", { onclick: () => choose({}) }, "Show its whole step")),
      found.data.length
        ? (wanted.sort === "groups" ? groups : ranking)(found.data, reviewing)
        : h("p.empty", whyEmpty()),
      found.more &&
        h(
          "section",
          action("Show more", () => (pages++, load())),
        ),
    );
    drawCurve();
  }

  function drawCurve() {
    curve.show({ ...progress.curves(undefined, task().name), chosen: onShow() });
  }

  function whyEmpty() {
    if (steps().length)
      return "No rollouts are stored for this step. A job keeps its latest, until some time after it ends.";
    if (progress.job.finished_at && wanted.split === "training") return "The job ended before its first step.";
    return wanted.split === "training"
      ? "Rollouts appear when the first step ends."
      : "No validation has run. It needs a validation file.";
  }

  function showRevised(scores) {
    const before = reviewing.revised;
    reviewing.revised = scores;
    if (Object.keys({ ...before, ...scores }).length) draw();
    return found.data.some((each) => each.id in scores);
  }

  async function showSide() {
    const which = JSON.stringify(task());
    if (which === sideFor) return side.refresh();
    sideFor = null;
    aside.replaceChildren(); // another task's grader must not be edited by mistake
    const made = await revision(progress, task(), {
      step: () => Number(wanted.step),
      open: reviewing.open,
      showRevised,
    });
    if (which !== JSON.stringify(task())) return;
    [side, sideFor] = [made, which];
    aside.replaceChildren(side);
  }

  showWanted();
  const showHeader = redrawing(header, () => progress.header("Review"));
  // New steps do not replace what is being read.
  await progress.watch(async () => {
    const { status, paused_for, waiting_for } = progress.job;
    showHeader([status, paused_for, waiting_for]);
    await Promise.all([found.data.length ? drawCurve() : load(), showSide()]);
  });
  return [h("section", header), h("div.review", h("div", toolbar, shown), aside)];
}
