// Shows one row of an evaluation: its fields, and each model's answer.

import { h } from "../lib/dom.js";
import { score } from "../lib/format.js";
import { answer, datasetRow, textBlock } from "../components/transcript.js";
import { code, facts, note, notice, panel } from "../components/widgets.js";
import { difference, scoreWriter, signedScore } from "./results.js";

/** Shows a row. `labels` has the models' labels in order, starting with the baseline's. */
export function sideBySide({ line, prompt, item, outcomes }, labels) {
  const scores = labels.map((label) => outcomes[label].score);
  const write = scoreWriter(scores);
  const cards = labels.map((label, index) => {
    const change = difference(scores[index], scores[0]);
    const figures = [
      h("b.score", write(scores[index])),
      change ? h(`b.${change > 0 ? "rose" : "fell"}`, { title: "Against the first" }, signedScore(change)) : null,
    ];
    return answerCard(label, outcomes[label], figures);
  });
  return panel(`Line ${line}`, rowFields(item, prompt), h("div.cards.wide", cards));
}

function rowFields(item, prompt) {
  if (!item) return [textBlock(prompt, "prompt"), note("The row's other fields could not be read from its file.")];
  const isWhole = Array.isArray(item.messages); // a very long conversation is kept only as the start of its text
  return datasetRow(isWhole ? item : { ...item, messages: [{ role: "user", content: prompt }] }, true);
}

function answerCard(label, outcome, figures) {
  const parts = [
    ...Object.entries(outcome.parts),
    ...Object.entries(outcome.guard_rails).map(([name, value]) => [`guard rail: ${name}`, value]),
  ];
  return h(
    "article.card",
    h("header", figures, outcome.finish_reason === "length" && h("span.badge.warn", "cut off"), code(label)),
    outcome.finish_reason ? answer(outcome) : note("The model gave no answer."),
    facts(
      parts.map(([name, value]) => [name, score(value)]),
      "parts",
    ),
    outcome.judge_reasoning && h("div.turn", h("span.role", "judge"), textBlock(outcome.judge_reasoning, "reasoning")),
    notice("bad", outcome.error),
  );
}
