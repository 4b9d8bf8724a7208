// Edits of jobs' graders. Each is kept as a draft until its job uses it or the user reverts it.

import { sameToServer } from "../lib/comparing.js";
import { storedDraft } from "../lib/drafts.js";
import { graderEditor } from "../graders/grader_editor.js";

/** Once `signal` has aborted the draft stores nothing, so that a late reply cannot overwrite what was typed since. */
export function draftOf(job, task, signal) {
  return new GraderDraft(job, task, signal);
}

/** The editor of one task's grader, and what has become of its edit. */
class GraderDraft {
  /**
   * What is stored with the edit:
   * - `base`, the grader that the editor was opened on, and `seen`, the job's latest grader that the user knows of.
   * - `pausedAt`, the step at which the job was paused while it was edited.
   * - `sent`, the edit in a Resume whose outcome is not known yet.
   * - `fork`, the id of a job that was forked with this very edit.
   * - `saveChoice`, `saving` and `savedVersion`, which belong to `grader_saving.js`.
   */
  state;
  replaced = false; // whether someone else changed the grader on screen, while it had no edit
  #store;

  constructor(job, task, signal) {
    const stored = storedDraft(`grader ${job.id} ${task.name ?? ""}`);
    this.#store = (value) => signal?.aborted || stored.write(value);
    Object.assign(this, { job, task });
    const { text, ...state } = stored.read() ?? {};
    this.#open(state.base ?? task.grader);
    if (text) this.editor.value = text;
    Object.assign(this.state, state);
    this.follow(job, task);
  }

  get edited() {
    return !sameToServer(this.#readOrNull(), this.state.seen);
  }

  /** Whether the edit would replace a grader that the user has not seen. */
  get conflicts() {
    return !sameToServer(this.task.grader, this.state.seen);
  }

  /** Whether the job was resumed without the edit. */
  get passedOver() {
    const { pausedAt } = this.state;
    const { status, step, finished_at: finished } = this.job;
    return pausedAt != null && (step > pausedAt || (status !== "paused" && !finished));
  }

  /** Brings the draft up to date with the job. An edit is dropped only if it has become the job's grader. */
  follow(job, task) {
    Object.assign(this, { job, task });
    if (this.conflicts) {
      if (this.state.sent && grewFrom(task.grader, this.state.sent)) this.accepted();
      else if (!this.edited) this.#showReplacement();
      else if (sameToServer(definition(this.#readOrNull()), definition(task.grader))) this.revert();
    }
    if (job.status === "paused" && this.state.pausedAt == null && this.edited) this.update({ pausedAt: job.step });
  }

  /** Stores the editor's text. Call it whenever the user types. */
  typed() {
    this.replaced = false;
    this.update({ fork: null, ...(this.job.status === "paused" && { pausedAt: this.job.step }) });
    if (!this.edited) this.state.pausedAt = null;
  }

  /** Records that the job has taken the edit that was `sent`. Whatever was typed since then remains an edit. */
  accepted() {
    if (!this.state.sent) return;
    if (sameToServer(this.#readOrNull(), this.state.sent)) this.revert();
    else this.update({ seen: this.task.grader, sent: null, pausedAt: null });
  }

  revert() {
    this.#open(this.task.grader);
    this.#store(null);
  }

  update(changes) {
    Object.assign(this.state, changes);
    this.#store(this.edited ? { ...this.state, text: this.editor.value } : null);
  }

  #showReplacement() {
    this.#open(this.task.grader);
    this.replaced = true;
  }

  #open(grader) {
    const param = this.task.name ? `grader graders.${this.task.name}` : "grader";
    this.editor = graderEditor(grader, "Grader", { param });
    this.state = { base: grader, seen: grader };
  }

  #readOrNull() {
    try {
      return this.editor.read();
    } catch {
      return null; // the text is not valid JSON
    }
  }
}

/** Returns whether `stored` is what the server made of `sent`, by naming it and filling in its defaults. */
export function grewFrom(stored, sent) {
  const contains = (whole, part) =>
    part?.constructor === Object
      ? Object.entries(part).every(([key, value]) => value === null || contains(whole?.[key], value))
      : sameToServer(whole, part);
  return contains(stored, definition(sent));
}

function definition(grader) {
  return { ...grader, name: null };
}
