// A job's Progress page: its curves, alarms, cost and checkpoints.

import { get, withQuery } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { count, duration, roughMoney, score, time } from "../lib/format.js";
import { may } from "../lib/session.js";
import { plainWords } from "../lib/wording.js";
import { chart } from "../components/chart.js";
import { badge, code, facts, note, panel, table } from "../components/widgets.js";
import { alarmWithEvidence, evidenceLink } from "./alarms.js";
import { jobHeader } from "./job_header.js";
import { isTrainer, JobProgress, plannedSteps, showsLoss, tasksOf } from "./job_progress.js";
import { settingsPanel } from "./job_settings.js";

const LOG_LENGTH = 50;
const ACCURACIES = { Training: "train_mean_token_accuracy", Validation: "full_valid_mean_token_accuracy" };
const WAITS = { Learner: "learner_wait_seconds", Sampler: "sampler_wait_seconds" };
const STALENESS = { Mean: "staleness", Most: "max_staleness" };
const NORMS = { "Before clipping": "gradient_norm" };

export async function job({ id, signal }) {
  const progress = await JobProgress.follow(id, signal);
  const hasLoss = showsLoss(progress.job);
  const [detailTitle, details] = isTrainer(progress.job) ? ["Gradient norm", NORMS] : ["Token accuracy", ACCURACIES];
  const [figures, alarms, checkpoints, log] = Array.from({ length: 4 }, () => h("div"));
  const scoreChart = chart("Scores by step", { height: 260 });
  const detailChart = chart("Detail by step");
  const lengthChart = chart("Length by step");
  const waitChart = chart("Waits by step");
  const stalenessChart = chart("Staleness by step");
  const partsPanel = panel(hasLoss ? detailTitle : "The grader's parts", detailChart);
  const hasEvaluationGrader = tasksOf(progress.job).some((task) => task.evaluation_grader);
  const rewardTitle = hasEvaluationGrader ? "Reward, beside the independent evaluation score" : "Reward";
  const show = {
    figures: redrawOnChange(figures, headlines),
    alarms: redrawOnChange(alarms, (events) => events.map((event) => alarmWithEvidence(progress.job, event))),
    checkpoints: redrawOnChange(checkpoints, checkpointTable),
    log: redrawOnChange(log, (events) => logTable(id, events)),
  };
  await progress.watch(async () => {
    const { job, events } = progress;
    const scores = progress.curves();
    const parts = hasLoss ? details : partReaders(progress);
    const versions = progress.graderVersions();
    const latest = scores.series.map(({ name, points }) => [name, points.at(-1)]);
    show.figures({ job, latest, graderSince: versions.at(-1)?.first_step });
    show.alarms(progress.alarms());
    show.log(events.filter((event) => event.type !== "metrics" && !event.data.alarm));
    scoreChart.show(scores);
    detailChart.show(progress.curves(parts));
    lengthChart.show(progress.curves({ "Tokens in an answer": "completion_tokens_mean" }));
    waitChart.show(progress.curves(WAITS));
    stalenessChart.show(progress.curves(STALENESS));
    partsPanel.hidden = !Object.keys(parts).length;
    show.checkpoints({ job, versions, list: (await get(`${progress.path}/checkpoints`, { limit: 200 })).data });
  });
  return [
    await jobHeader(progress, "Progress"),
    figures,
    panel(
      hasLoss ? "Loss" : rewardTitle,
      scoreChart,
      !hasEvaluationGrader &&
        progress.job.method.reinforcement &&
        note("This job has no evaluation grader, so nothing shows whether a rising reward is earned or hacked."),
    ),
    alarms,
    h("div.columns", partsPanel, !hasLoss && panel("Length", lengthChart)),
    progress.job.method.reinforcement &&
      h(
        "div.columns",
        panel("Seconds spent waiting", waitChart),
        progress.job.hyperparameters.max_staleness > 0 && panel("Staleness of answers, in steps", stalenessChart),
      ),
    panel("Checkpoints", checkpoints),
    h("div.columns", await settingsPanel(progress), panel("Events", log)),
  ];
}

/** `latest` has each curve's name and last point. `graderSince` is the first step of a grader that replaced another. */
function headlines({ job, latest, graderSince }) {
  const figure = (name, [step, value]) => {
    const earlierGrader = name.endsWith("reward") && step < graderSince && ", by an earlier grader";
    return [score(value), (step !== job.step || earlierGrader) && note(`at step ${step}`, earlierGrader)];
  };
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
      ...latest.map(([name, point]) => [name, point && figure(name, point)]),
      [
        "Cost so far",
        [
          roughMoney(spent),
          estimate && [
            h("small", ` of about ${roughMoney(estimate.amount_micros)}`),
            bar(spent, estimate.amount_micros, "Cost"),
          ],
          job.status === "running" && note("Training is billed at each checkpoint."),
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

function checkpointTable({ job, versions, list }) {
  const metric = (name) => (checkpoint) => score(checkpoint.metrics[name]);
  const metrics =
    job.method.type === "supervised"
      ? { "Training loss": metric("train_loss"), "Validation loss": metric("full_valid_loss") }
      : { "Training reward": metric("train_mean_reward"), "Evaluation score": metric("full_valid_evaluation_score") };
  const grader = ({ step_number: step }) => `Version ${versions.findLast((each) => each.first_step <= step).version}`;
  const model = ({ fine_tuned_model_checkpoint: name }) => [
    may("train") ? h("a", { href: withQuery("#/playground", { model: name }) }, code(name)) : code(name),
    name === job.best_model && job.beat_start !== false && [" ", h("span.badge.good", "best")],
  ];
  return table(
    {
      Step: (checkpoint) => count(checkpoint.step_number),
      ...metrics,
      ...(versions.length && { Grader: grader }),
      [may("train") ? "Try it" : "Model"]: model,
    },
    list,
    "No checkpoint yet.",
  );
}

/** Shows the latest events first. The oldest of a long log are folded away. */
function logTable(id, events) {
  const message = (event) => [
    event.level !== "info" && [badge(event.level), " "],
    "grader_output" in event.data ? event.message : plainWords(event.message),
    event.data.rollouts && [" ", evidenceLink(id, event, "Read those rollouts")],
  ];
  const draw = (part) =>
    table({ Time: (event) => time(event.created_at), Message: message }, part.reverse(), "Nothing has happened yet.");
  const earlier = events.slice(0, -LOG_LENGTH);
  return [
    draw(events.slice(-LOG_LENGTH)),
    earlier.length > 0 && h("details", h("summary", "Earlier events"), draw(earlier)),
  ];
}
