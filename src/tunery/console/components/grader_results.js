// What an audit or a rescoring found.

import { h } from "../lib/dom.js";
import { count, score, several, words } from "../lib/format.js";
import { passage, toolCall } from "./transcript.js";
import { badge, facts, note } from "./widgets.js";

export function auditResult(audit) {
  const verdict = !audit.passed ? "failed" : audit.conclusive ? "passed" : "inconclusive";
  const finding = (each) =>
    h(
      "article.finding",
      h("p", badge(each.kind), " ", h("b", words(each.check)), ": ", each.message),
      each.calls.map(toolCall),
      each.answer != null && [note(`This answer scores ${score(each.score)}:`), passage(each.answer)],
    );
  return [
    h(
      "p",
      "Audit ",
      badge(verdict),
      ` on ${several(audit.rows, "row")}`,
      audit.examples > 0 && ` and ${several(audit.examples, "marked example")}`,
    ),
    verdict === "passed" && note("None of the usual tricks fooled it. Still read the rollouts."),
    audit.findings.map(finding),
  ];
}

/** `open` is given a rollout whose group is wanted. */
export function rescoringResult(found, open) {
  const change = ({ rollout, score: revised, error }) =>
    h(
      "article.finding",
      h(
        "p",
        h("b", `${score(rollout.score)} → ${score(revised)} `),
        h("button.link", { onclick: () => open(rollout) }, `Step ${rollout.step}, line ${rollout.line}`),
      ),
      passage(rollout.answer),
      error && h("p.problem", error),
    );
  return [
    facts({
      "Scores changed": `${count(found.changed)} of ${count(found.samples)}`,
      "Mean reward": `${score(found.mean_before)} → ${score(found.mean_after)}`,
      "Groups with a new winner": `${found.groups_with_new_winner} of ${found.groups}`,
      "Groups without signal": `${found.groups_without_signal_before} → ${found.groups_without_signal_after}`,
    }),
    found.errors > 0 &&
      h("p.problem", `The grader failed on ${several(found.errors, "answer")}: ${found.changes[0].error}`),
    found.changes.length > 0 && h("details", h("summary", "The largest changes"), found.changes.map(change)),
  ];
}
