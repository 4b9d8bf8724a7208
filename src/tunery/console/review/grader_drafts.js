// Unsaved edits of jobs' graders. They are kept in memory, so they survive a visit to another page but not a reload.

import { graderEditor } from "../graders/grader_editor.js";

const drafts = new Map();

export function draftOf(job, task) {
  const key = JSON.stringify([job.id, task.name, task.grader]);
  if (!drafts.has(key)) drafts.set(key, new Draft(task.grader));
  return drafts.get(key);
}

class Draft {
  #grader;
  #original;

  constructor(grader) {
    this.#grader = grader;
    this.revert();
  }

  revert() {
    this.editor = graderEditor(this.#grader);
    this.#original = JSON.stringify(this.editor.read());
  }

  get edited() {
    try {
      return JSON.stringify(this.editor.read()) !== this.#original;
    } catch {
      return true; // the text is no longer valid JSON, so it must have been edited
    }
  }
}
