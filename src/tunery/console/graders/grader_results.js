// Shows the results of trying a grader: an audit probes it for loopholes, and a rescoring runs it on stored rollouts.

import { route } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, humanize, plural, score } from "../lib/format.js";
import { plainWords } from "../lib/wording.js";
import { answer, textBlock, toolCall } from "../components/transcript.js";
import { badge, facts, note, notice } from "../components/widgets.js";

export function auditResult(audit) {
  let verdict = "failed";
  if (audit.passed) verdict = audit.conclusive ? "passed" : "inconclusive";
  const findingCard = (finding) =>
    h(
      "article.finding",
      h("p", badge(finding.kind), " ", h("b", humanize(finding.check)), ": ", plainWords(finding.message)),
      finding.calls.map(toolCall),
      finding.answer != null && [note(`This answer scores ${score(finding.score)}:`), textBlock(finding.answer)],
      markLink(finding.mark, "Open its mark"),
      finding.right_mark && [
        note(`The good answer scores ${score(finding.right_score)}:`),
        textBlock(finding.right_answer),
      ],
      markLink(finding.right_mark, "Open the good answer's mark"),
    );
  return [
    h(
      "p",
      "Audit ",
      badge(verdict),
      ` on ${plural(audit.rows, "row")}`,
      audit.examples > 0 && ` and ${plural(audit.examples, "marked example")}`,
    ),
    verdict === "passed" && note("None of the usual tricks fooled the grader. You should still read the rollouts."),
    audit.findings.map(findingCard),
  ];
}

function markLink(mark, text) {
  return mark && h("p", h("a", { href: route`#/jobs/${mark.job_id}/marks?mark=${mark.id}` }, text));
}

/** Shows a rescoring. `openGroup` is called with a rollout when the user asks to see its group. */
export function rescoringResult(rescoring, openGroup) {
  const changeCard = ({ rollout, score: revised, error, judge_reasoning: reasons }) =>
    h(
      "article.finding",
      h(
        "p",
        h("b", `${score(rollout.score)} → ${score(revised)} `),
        h("button.link", { onclick: () => openGroup(rollout) }, `Step ${rollout.step}, line ${rollout.line}`),
      ),
      answer(rollout),
      reasons && h("div.turn", h("span.role", "revised judge"), textBlock(reasons, "reasoning")),
      error && h("p.problem", error),
    );
  return [
    facts({
      "Scores changed": `${count(rescoring.changed)} of ${count(rescoring.samples)}`,
      "Mean reward": `${score(rescoring.mean_before)} → ${score(rescoring.mean_after)}`,
      "Groups with a new winner": `${rescoring.groups_with_new_winner} of ${rescoring.groups}`,
      "Groups without signal": `${rescoring.groups_without_signal_before} → ${rescoring.groups_without_signal_after}`,
    }),
    rescoring.errors > 0 &&
      h("p.problem", `The grader failed on ${plural(rescoring.errors, "answer")}: ${rescoring.changes[0].error}`),
    rescoring.refusals.map((refusal) => notice("warn", refusal)),
    rescoring.changes.length > 0 &&
      h("details", h("summary", "The largest changes"), rescoring.changes.map(changeCard)),
  ];
}
