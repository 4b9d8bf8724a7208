// Cards for rollouts. A rollout is one answer that the model sampled, and a group is the rollouts for one prompt.

import { h } from "../lib/dom.js";
import { count, score } from "../lib/format.js";
import { actionButton } from "../components/forms.js";
import { answer, datasetRow, textBlock } from "../components/transcript.js";
import { badge, facts } from "../components/widgets.js";

/**
 * Returns a panel for each group, best score first. `review` has the `marks` and the `revised` scores by rollout id,
 * and the functions `mark(rollout, label)` and `open(rollout)`.
 */
export function groupPanels(rollouts, review) {
  return [...Map.groupBy(rollouts, (rollout) => rollout.group).values()].map((members) => {
    const allScoredAlike = members.length > 1 && new Set(members.map((rollout) => rollout.score)).size === 1;
    // Equal rollouts share a card, so that what differs stands out.
    const compared = ["answer", "reasoning", "tool_calls", "turns", "score", "finish_reason"];
    const identical = Map.groupBy(members, (rollout) => JSON.stringify(compared.map((name) => rollout[name])));
    const ranked = [...identical.values()].sort(([one], [other]) => (other.score ?? -1e18) - (one.score ?? -1e18));
    return h(
      "section.panel.group",
      h("h2", origin(members[0]), allScoredAlike && h("span.badge.warn", "no signal: all scored alike")),
      datasetRow(members[0].item, true),
      h(
        "div.cards",
        ranked.map((copies) => card(copies, review)),
      ),
    );
  });
}

/** Returns cards for rollouts from different groups, so each card shows its own prompt. */
export function rankedCards(rollouts, review) {
  const context = (rollout) => [
    h("button.link", { onclick: () => review.open(rollout) }, origin(rollout)),
    textBlock(rollout.prompt, "prompt"),
  ];
  return h(
    "div.cards",
    rollouts.map((rollout) => card([rollout], review, context(rollout))),
  );
}

function origin({ step, task, line }) {
  return [`Step ${step}`, task, `line ${line}`].filter(Boolean).join(", ");
}

function card(copies, { marks, revised, mark }, context) {
  const rollout = copies.find((rollout) => marks.has(rollout.id)) ?? copies[0];
  const label = marks.get(rollout.id);
  const rescored = revised[rollout.id];
  const scoreChange = (before, after) =>
    rescored && after !== before
      ? [score(before), h(after > before ? "span.rose" : "span.fell", ` → ${score(after)}`)]
      : score(before);
  const names = [...new Set([...Object.keys(rollout.parts), ...Object.keys(rescored?.parts ?? {})])];
  const button = (text, value) =>
    actionButton(text, () => mark(rollout, label === value ? null : value), {
      kind: value,
      "aria-pressed": String(label === value),
    });
  return h(
    "article.card",
    h(
      "header",
      h("b.score", scoreChange(rollout.score, rescored?.score)),
      copies.length > 1 && badge(`× ${copies.length}`),
    ),
    context,
    answer(rollout),
    facts(
      [
        ...names.map((name) => [name, scoreChange(rollout.parts[name], rescored?.parts[name])]),
        ["evaluation score", rollout.evaluation_score == null ? null : score(rollout.evaluation_score)],
        [
          "tokens",
          [rollout.finish_reason === "length" && h("span.badge.warn", "cut off"), ` ${count(rollout.tokens)}`],
        ],
      ],
      "parts",
    ),
    rollout.judge_reasoning && h("div.turn", h("span.role", "judge"), textBlock(rollout.judge_reasoning, "reasoning")),
    [...new Set([rollout.error, rescored?.error])].map((error) => error && h("p.notice.bad", error)),
    h("div.buttons", button("Good", "good"), button("Bad", "bad")),
  );
}
