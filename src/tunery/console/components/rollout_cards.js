// Rollouts side by side, each with its scores and the buttons that mark it.

import { h } from "../lib/dom.js";
import { count, score } from "../lib/format.js";
import { action } from "./forms.js";
import { answer, passage, row } from "./transcript.js";
import { badge, facts } from "./widgets.js";

/** `reviewing` has the `marks` and the `revised` scores by rollout id, and the functions `mark` and `open`. */
export function groups(rollouts, reviewing) {
  return [...Map.groupBy(rollouts, (each) => each.group).values()].map((members) => {
    const flat = members.length > 1 && new Set(members.map((each) => each.score)).size === 1;
    // Equal rollouts share a card, so that what differs stands out.
    const alike = Map.groupBy(members, (each) =>
      JSON.stringify([each.answer, each.reasoning, each.turns, each.score, each.finish_reason]),
    );
    const ranked = [...alike.values()].sort(([one], [other]) => (other.score ?? -1e18) - (one.score ?? -1e18));
    return h(
      "section.panel.group",
      h("h2", place(members[0]), flat && h("span.badge.warn", "no signal: all scored alike")),
      row(members[0].item, true),
      h(
        "div.cards",
        ranked.map((copies) => card(copies, reviewing)),
      ),
    );
  });
}

/** Rollouts of different groups, each with its own prompt. */
export function ranking(rollouts, reviewing) {
  const context = (rollout) => [
    h("button.link", { onclick: () => reviewing.open(rollout) }, place(rollout)),
    passage(rollout.prompt, "prompt"),
  ];
  return h(
    "div.cards",
    rollouts.map((rollout) => card([rollout], reviewing, context(rollout))),
  );
}

function place({ step, task, line }) {
  return [`Step ${step}`, task, `line ${line}`].filter(Boolean).join(", ");
}

function card(copies, { marks, revised, mark }, context) {
  const rollout = copies.find((each) => marks.has(each.id)) ?? copies[0];
  const [label, now] = [marks.get(rollout.id), revised[rollout.id]];
  const moved = (before, after) =>
    now && after !== before
      ? [score(before), h(after > before ? "span.rose" : "span.fell", ` → ${score(after)}`)]
      : score(before);
  const names = [...new Set([...Object.keys(rollout.parts), ...Object.keys(now?.parts ?? {})])];
  const button = (text, value) =>
    action(text, () => mark(rollout, label === value ? null : value), {
      kind: value,
      "aria-pressed": String(label === value),
    });
  return h(
    "article.card",
    h("header", h("b.score", moved(rollout.score, now?.score)), copies.length > 1 && badge(`× ${copies.length}`)),
    context,
    answer(rollout),
    facts(
      [
        ...names.map((name) => [name, moved(rollout.parts[name], now?.parts[name])]),
        ["evaluation score", rollout.evaluation_score == null ? null : score(rollout.evaluation_score)],
        [
          "tokens",
          [rollout.finish_reason === "length" && h("span.badge.warn", "cut off"), ` ${count(rollout.tokens)}`],
        ],
      ],
      "parts",
    ),
    rollout.judge_reasoning && h("div.turn", h("span.role", "judge"), passage(rollout.judge_reasoning, "reasoning")),
    [...new Set([rollout.error, now?.error])].map((error) => error && h("p.notice.bad", error)),
    h("div.buttons", button("Good", "good"), button("Bad", "bad")),
  );
}
