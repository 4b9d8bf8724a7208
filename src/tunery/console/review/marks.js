// A job's Marks page: the answers that are marked good or bad, each with the way to its rollout.

import { route, withQuery } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { plural, time } from "../lib/format.js";
import { may } from "../lib/session.js";
import { actionButton } from "../components/forms.js";
import { answer, datasetRow } from "../components/transcript.js";
import { note, panel } from "../components/widgets.js";
import { jobHeader } from "../jobs/job_header.js";
import { JobProgress } from "../jobs/job_progress.js";
import { JobMarks } from "./job_marks.js";

/** The query's `mark` names a mark to show first, as an audit's finding does. */
export async function marks({ id, query, signal }) {
  const [progress, jobMarks] = await Promise.all([JobProgress.follow(id, signal), JobMarks.follow(id, signal)]);
  const list = h("div");
  const cardsOf = (some) =>
    h(
      "div.cards.marks",
      some.map((mark) => card(mark, id, jobMarks)),
    );
  const show = redrawOnChange(list, (all) => {
    const linked = all.filter((mark) => mark.id === query.get("mark"));
    const others = all.filter((mark) => !linked.includes(mark));
    return [
      query.has("mark") &&
        panel("The mark that the audit found", linked.length ? cardsOf(linked) : note("That mark has been removed.")),
      others.length > 0 &&
        panel(
          plural(others.length, linked.length ? "other mark" : "mark"),
          note("An audit checks the grader against these answers."),
          cardsOf(others),
        ),
      !all.length && h("p.empty", "No answer is marked. Press Good or Bad under a rollout, on the Review tab."),
    ];
  });
  jobMarks.onChange = () => show(jobMarks.all);
  show(jobMarks.all);
  return [await jobHeader(progress, "Marks"), list];
}

function card(mark, jobId, jobMarks) {
  const isInherited = mark.job_id !== jobId;
  const remove = actionButton("Remove", () => jobMarks.set([mark], null), {
    question: removalQuestion(mark, isInherited),
  });
  return h(
    "article.card",
    h(
      "header",
      h(`span.badge.${mark.label}`, `marked ${mark.label}`),
      mark.finish_reason === "length" && h("span.badge.warn", "cut off"),
      mark.task && h("span.note", mark.task),
    ),
    h("div", datasetRow(mark.item, true)),
    h(
      "div.answer",
      { tabindex: mark.turns.length > 0 && 0 },
      !mark.turns.length && h("span.role", "answer"),
      answer(mark),
    ),
    note(
      `Marked on ${time(mark.created_at)}`,
      isInherited && [
        ", in ",
        h("a", { href: route`#/jobs/${mark.job_id}/marks` }, "a job that this one was forked from"),
      ],
    ),
    h("footer", rolloutLink(mark), may("train") && remove),
  );
}

function rolloutLink({ job_id: jobId, group, step, split, task }) {
  if (!group) return note("Its rollout is no longer stored.");
  const href = withQuery(route`#/jobs/${jobId}/review`, { group, step, split, task });
  return h("a", { href }, `Open its rollout, at step ${step}`);
}

function removalQuestion(mark, isInherited) {
  return [
    `Remove this “${mark.label}” mark?`,
    isInherited && "The job that this one was forked from loses it too.",
    !mark.group && "Its rollout is no longer stored, so it cannot be marked again.",
  ]
    .filter(Boolean)
    .join(" ");
}
