// The review screen's side panel: edit the grader, try the edit, and continue training with it.

import { route } from "../lib/api.js";
import { fill, h, redrawOnChange } from "../lib/dom.js";
import { may } from "../lib/session.js";
import { actionButton } from "../components/forms.js";
import { clearErrors } from "../components/problems.js";
import { note } from "../components/widgets.js";
import { graderEditor } from "../graders/grader_editor.js";
import { tasksOf } from "../jobs/job_progress.js";
import { draftOf } from "./grader_drafts.js";
import { graderTrials } from "./grader_trials.js";
import { resumeOrFork } from "./resume_or_fork.js";

/**
 * Returns the panel. Call its `refresh()` whenever the job, the marks or the chosen task or step has changed.
 *
 * `view` connects it to the review screen: `task()` and `step()` give what is chosen, `showTask(name)` chooses a task,
 * `marks` is the job's JobMarks, `open(rollout)` shows a rollout's group, `showRevised(scores)` puts new scores on the
 * cards, and `signal` aborts when the user leaves.
 */
export async function graderPanel(progress, view) {
  if (!may("train")) return readOnlyPanel(view);
  const drafts = tasksOf(progress.job).map((task) => draftOf(progress.job, task, view.signal));
  const shown = () => drafts.find(({ task }) => task.name === view.task().name);
  const act = (change) => () => {
    change(shown());
    refresh();
  };
  const title = h("h2");
  const editorBox = h("div", { oninput: act((draft) => draft.typed()) });
  const [before, after] = [h("div", { "aria-live": "polite" }), h("div")];
  const showBefore = redrawOnChange(before, (news) => newsOf(news, act));
  const showAfter = redrawOnChange(after, (edit) => edit && editedNote(edit, act));
  const trials = graderTrials(progress, view);
  const continuing = await resumeOrFork(progress, drafts, view);
  const node = h("section.panel", { "data-form": true }, title, before, editorBox, after, trials, continuing);
  let causesOfErrors;

  function refresh() {
    const { job } = progress;
    tasksOf(job).forEach((task, index) => drafts[index].follow(job, task));
    const draft = shown();
    const { task, editor, edited, conflicts, state } = draft;
    title.textContent = titleOf("Edit the grader", task);
    if (editorBox.firstChild !== editor) fill(editorBox, editor);
    showBefore({
      theirs: conflicts && task.grader,
      passedOver: edited && draft.passedOver && nextMove(job),
      replaced: draft.replaced,
    });
    showAfter(edited && { fork: state.fork });
    trials.show(draft);
    continuing.show(draft);

    const jobState = [job.status, job.paused_for, job.blocked_by, job.budget_micros, job.grader_version, job.step > 0];
    const causes = JSON.stringify([jobState, task.name, editor.value, conflicts, view.step(), view.marks.summary()]);
    if (causes !== causesOfErrors) clearErrors(node);
    causesOfErrors = causes;
  }

  return Object.assign(node, { refresh });
}

function readOnlyPanel(view) {
  const node = h("section.panel");
  const show = redrawOnChange(node, (task) => [h("h2", titleOf("The grader", task)), readOnly(task.grader, "Grader")]);
  return Object.assign(node, { refresh: () => show(view.task()) });
}

function readOnly(grader, label) {
  const editor = graderEditor(grader, label);
  for (const box of editor.querySelectorAll("textarea")) {
    box.readOnly = true;
    box.removeAttribute("data-param");
    if (label !== "Grader" && !box.ariaLabel.startsWith(label)) box.ariaLabel = `${label}, ${box.ariaLabel}`;
  }
  return editor;
}

function titleOf(prefix, { name: taskName, grader: { name } }) {
  return `${prefix}${name === "grader" ? "" : `: ${name}`}${taskName ? `, for ${taskName}` : ""}`;
}

function nextMove(job) {
  if (job.finished_at) return "Fork the job to use it.";
  return job.status === "paused" ? "Resume or fork the job to use it." : "To use it, pause the job or fork it.";
}

/** Says what a teammate has done to the job's grader meanwhile. */
function newsOf({ theirs, passedOver, replaced }, act) {
  if (theirs) {
    const keep = act((draft) => draft.update({ seen: theirs, pausedAt: null }));
    const revert = act((draft) => draft.revert());
    return [
      h("p.notice.warn", "Someone resumed this job with another grader while you were editing. Your edit is kept."),
      readOnly(theirs, "Their grader"),
      h(
        "div.beside",
        actionButton("Keep my edit", keep),
        actionButton("Use their grader", revert, { question: "Throw your edit away?" }),
      ),
    ];
  }
  if (passedOver) return h("p.notice.warn", `This job was resumed without your edit, which is kept. ${passedOver}`);
  return replaced && h("p.notice", "Someone resumed this job with another grader, which is the one shown here.");
}

function editedNote({ fork }, act) {
  const revert = act((draft) => draft.revert());
  return note(
    fork ? ["Edited, and used in ", h("a", { href: route`#/jobs/${fork}` }, "a fork"), ". "] : "Edited. ",
    actionButton("Revert", revert, { kind: "link", question: "Throw the edit away?" }),
  );
}
