// Words a file's problems for a place where the fields that name its columns are on show.

import { COLUMNS_HINT, COLUMN_LABELS, plainWords } from "../lib/wording.js";

/** Returns the message of a file's refusal, in words that can follow a label. `columns` are those that the file has. */
export function fileProblem({ message, status }, columns) {
  if (status === 404) return "this file has been deleted.";
  const reworded = message
    .replace(/^(?:validation_)?file: (?=an? |compressed |not a )/, "this is ")
    .replace(/^(?:validation_)?file[,:] /, "")
    .replace(/^(?:validation_)?file /, "this file ")
    .replace(COLUMNS_HINT, "");
  // A prompt column cannot mend a template that names a missing column.
  const templateAdvice = `Use only those names in “${COLUMN_LABELS.template}”.`;
  return plainWords(columns?.template ? reworded.replace(/To name the prompt's column, .*/, templateAdvice) : reworded);
}

/** Returns whether naming the file's columns might mend this refusal. */
export function concernsColumns({ message }) {
  return /`columns\[|there is no column|no sheet is called/.test(message);
}
