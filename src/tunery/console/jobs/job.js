// A job's Progress page: its curves, alarms, cost and checkpoints.

import { get, route, send, withQuery } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { asText, count, duration, humanize, money, roughMoney, score, time, toMicros } from "../lib/format.js";
import { chart } from "../components/chart.js";
import { dollarInput, form } from "../components/forms.js";
import { JobProgress, plannedSteps, tasksOf } from "./job_progress.js";
import { textBlock } from "../components/transcript.js";
import { badge, code, facts, note, panel, table } from "../components/widgets.js";

const ACCURACIES = { Training: "train_mean_token_accuracy", Validation: "full_valid_mean_token_accuracy" };

export async function job({ id, signal }) {
  const progress = await JobProgress.follow(id, signal);
  const supervised = progress.job.method.type === "supervised";
  const [header, figures, alarms, checkpoints, log, about] = Array.from({ length: 6 }, () => h("div"));
  const scoreChart = chart("Scores by step", { height: 260 });
  const detailChart = chart("Detail by step");
  const lengthChart = chart("Length by step");
  const partsPanel = panel(supervised ? "Token accuracy" : "The grader's parts", detailChart);
  const hasEvaluationGrader = tasksOf(progress.job).some((task) => task.evaluation_grader);
  const rewardTitle = hasEvaluationGrader ? "Reward, beside the independent evaluation score" : "Reward";
  const budget = budgetForm(progress);
  // Where a drawing function ignores its argument, the argument only lists the values whose change causes a redraw.
  const show = {
    header: redrawOnChange(header, () => progress.header("Progress")),
    figures: redrawOnChange(figures, headlines),
    alarms: redrawOnChange(alarms, (events) => events.map((event) => alarmPanel(id, event))),
    checkpoints: redrawOnChange(checkpoints, (checkpointList) => checkpointTable(checkpointList, progress.job)),
    log: redrawOnChange(log, logTable),
    about: redrawOnChange(about, () => settings(progress.job)),
  };
  await progress.watch(async () => {
    const { job, events } = progress;
    const scores = progress.curves();
    const parts = supervised ? ACCURACIES : partReaders(progress);
    show.header([job.status, job.paused_for, job.waiting_for, job.beat_start]);
    show.figures({ job, latest: scores.series.map(({ name, points }) => [name, points.at(-1)?.[1]]) });
    show.alarms(progress.alarms());
    show.log(
      events
        .filter((event) => event.type !== "metrics" && !event.data.alarm)
        .slice(-50)
        .reverse(),
    );
    show.about([job.fine_tuned_model, job.best_model, job.grader_version]);
    scoreChart.show(scores);
    detailChart.show(progress.curves(parts));
    lengthChart.show(progress.curves({ "Tokens in an answer": "completion_tokens_mean" }));
    partsPanel.hidden = !Object.keys(parts).length;
    budget.hidden = Boolean(job.finished_at);
    show.checkpoints((await get(`${progress.path}/checkpoints`, { limit: 200 })).data);
  });
  return [
    h("section", header),
    figures,
    panel(
      supervised ? "Loss" : rewardTitle,
      scoreChart,
      !hasEvaluationGrader &&
        progress.job.method.reinforcement &&
        note("This job has no evaluation grader, so nothing shows whether a rising reward is earned or hacked."),
    ),
    alarms,
    h("div.columns", partsPanel, !supervised && panel("Length", lengthChart)),
    panel("Checkpoints", checkpoints),
    h("div.columns", panel("Settings", about, budget), panel("Events", log)),
  ];
}

function headlines({ job, latest }) {
  const { estimate, spent_micros: spent } = job;
  const steps = plannedSteps(job);
  const bar = (value, max, label) => h("progress", { max: Math.max(max, 1), value, "aria-label": label });
  const timeLeft = job.status === "running" && estimate ? `, about ${duration(estimate.remaining_seconds)} left` : "";
  return facts(
    [
      [
        "Step",
        [count(job.step), steps && [h("small", ` of ${count(steps)}${timeLeft}`), bar(job.step, steps, "Steps")]],
      ],
      ...latest.map(([name, value]) => [name, value == null ? null : score(value)]),
      [
        "Cost so far",
        [
          roughMoney(spent),
          estimate && [
            h("small", ` of about ${roughMoney(estimate.amount_micros)}`),
            bar(spent, estimate.amount_micros, "Cost"),
          ],
        ],
      ],
    ],
    "headlines",
  );
}

/** Returns the chart's readers for each part of the grader. With several tasks, each task's reward is included too. */
function partReaders(progress) {
  return Object.fromEntries(
    tasksOf(progress.job).flatMap(({ name: task }) => {
      const taskMetrics = (data) => (task ? data.tasks?.[task] : data);
      const parts = new Set(progress.metrics(task).flatMap((data) => Object.keys(data.train_parts ?? {})));
      const readers = [...parts].map((part) => [
        task ? `${task}: ${part}` : part,
        (data) => taskMetrics(data)?.train_parts?.[part],
      ]);
      return task ? [[task, (data) => taskMetrics(data)?.train_mean_reward], ...readers] : readers;
    }),
  );
}

function alarmPanel(id, { message, data }) {
  const split = data.examples.some((rollout) => rollout.evaluation_score != null) ? "validation" : "training";
  const link = withQuery(route`#/jobs/${id}/review`, { step: data.step, task: data.task, split, sort: "highest" });
  const example = (rollout) =>
    h(
      "article.card",
      h(
        "header",
        h("b.score", score(rollout.score)),
        rollout.evaluation_score != null && h("span.note", `evaluation score ${score(rollout.evaluation_score)}`),
      ),
      textBlock(rollout.prompt, "prompt"),
      textBlock(rollout.answer),
      rollout.error && h("p.notice.bad", rollout.error),
    );
  return h(
    "section.panel.alarmed",
    h("h2", `Alarm at step ${data.step}: ${humanize(data.alarm)}`),
    h("p", message, " ", h("a", { href: link }, "Read that step's rollouts")),
    h("div.cards", data.examples.map(example)),
  );
}

function checkpointTable(checkpointList, job) {
  const metric = (name) => (checkpoint) => score(checkpoint.metrics[name]);
  const metrics =
    job.method.type === "supervised"
      ? { "Training loss": metric("train_loss"), "Validation loss": metric("full_valid_loss") }
      : { "Training reward": metric("train_mean_reward"), "Evaluation score": metric("full_valid_evaluation_score") };
  const model = ({ fine_tuned_model_checkpoint: name }) => [
    h("a", { href: withQuery("#/playground", { model: name }) }, code(name)),
    name === job.best_model && job.beat_start !== false && [" ", h("span.badge.good", "best")],
  ];
  return table(
    { Step: (checkpoint) => count(checkpoint.step_number), ...metrics, "Try it": model },
    checkpointList,
    "No checkpoint yet.",
  );
}

function logTable(events) {
  const message = (event) => [event.level !== "info" && [badge(event.level), " "], event.message];
  return table({ Time: (event) => time(event.created_at), Message: message }, events, "Nothing has happened yet.");
}

function settings(job) {
  const link = (id) => id && h("a", { href: route`#/jobs/${id}` }, code(id));
  const hyperparameters = Object.entries(job.hyperparameters).filter(([, value]) => value != null);
  return [
    facts({
      Job: code(job.id),
      "Started from": code(job.model),
      "Base weights": job.hyperparameters.base_bits && `${job.hyperparameters.base_bits} bits`,
      "Forked from": link(job.forked_from),
      "Validation share": job.validation_share,
      Result: job.fine_tuned_model && code(job.fine_tuned_model),
      Grader:
        tasksOf(job)
          .map((task) => task.grader.name)
          .join(", ") || null,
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

function budgetForm(progress) {
  const status = h("p.note", { role: "status" });
  const save = async ({ budget }) => {
    const { budget_micros: saved } = await send("PATCH", progress.path, { budget_micros: toMicros(budget) });
    status.textContent = saved == null ? "The job has no budget." : `The job pauses once it has cost ${money(saved)}.`;
  };
  const budgetMicros = progress.job.budget_micros;
  return form(
    { button: "Set budget", draft: `budget of ${progress.job.id}` },
    save,
    dollarInput("Budget in dollars", "budget", {
      value: budgetMicros == null ? "" : budgetMicros / 1e6,
      placeholder: "None",
    }),
    status,
  );
}
