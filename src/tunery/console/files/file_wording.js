// Words a file's problems with the labels of the fields that name its columns.

import { plainWords } from "../lib/wording.js";

/** The label of each of a file's options, which the API calls its `columns`. */
export const COLUMN_LABELS = {
  sheet: "Sheet",
  user: "Prompt column",
  system: "System column",
  assistant: "Answer column",
  ignore: "Columns for the grader alone",
  suspect_rows: "Totals and bad answers",
  template: "Prompt template",
};
export const SUSPECT_ROWS = { skip: "Leave them out", keep: "Keep them" };

/** Returns the message of a file's refusal, as the screen words it. */
export function fileProblem({ message, status }) {
  if (status === 404) return "this file has been deleted.";
  const reworded = message
    .replace(/^(?:validation_)?file(?:, |: | )/, subject)
    .replace(/messages: this field is required, as in \{.*?\}\]\}\./, "no column is known to hold the prompt.")
    .replace(/upload with `columns\[(\w+)\]=([^`]*)`/g, advice);
  return plainWords(reworded);
}

/** Returns whether naming the file's columns might mend this refusal. */
export function concernsColumns({ message }) {
  return /`columns\[|there is no column|no sheet is called/.test(message);
}

/** Replaces the name of the API's parameter at a message's start, as in "file: a PDF" or "file is empty". */
function subject(start, _, message) {
  if (start.endsWith("file ")) return "this file ";
  return /^(an? |compressed |not a )/.test(message.slice(start.length)) && start.endsWith(": ") ? "this is " : "";
}

function advice(_, option, value) {
  const label = `“${COLUMN_LABELS[option]}”`;
  if (value === "NAME") return `choose it under ${label}`;
  return `set ${label} to “${option === "suspect_rows" ? SUSPECT_ROWS[value] : value}”`;
}
