// Edits of jobs' graders. One outlasts a visit to another page.

import { graderEditor } from "./grader_editor.js";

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
      return true; // into something that is not JSON
    }
  }
}
