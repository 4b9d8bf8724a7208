// Puts the server's messages into the screen's language.
//
// They are written for the API and the CLI, and jobs keep theirs as they were written, so they are reworded here.

import { humanize } from "./format.js";

/** The labels of the hyperparameters that have a field of their own on the New job page. */
export const HYPERPARAMETER_LABELS = {
  max_steps: "Steps",
  batch_size: "Prompts per step",
  learning_rate: "Learning rate",
  group_size: "Answers per prompt",
  max_completion_tokens: "Longest answer, in tokens",
  review_every: "Steps between reviews",
  max_staleness: "Steps to run ahead",
  base_bits: "Base weights",
};

/** The labels of a file's options, which the API calls its `columns`. */
export const COLUMN_LABELS = {
  sheet: "Sheet",
  user: "Prompt column",
  system: "System column",
  assistant: "Answer column",
  ignore: "Columns for the grader alone",
  suspect_rows: "Totals, blanks and bad answers",
  template: "Prompt template",
};
export const SUSPECT_ROWS = { skip: "Leave them out", keep: "Keep them" };
/** The sentence that ends every message that advises naming a file's columns. */
export const COLUMNS_HINT = / \(On the command line, columns\[X\]=Y .*?'\.\)/g;
const FILE_LABELS = { training_file: "Training data", validation_file: "Validation data", file: "The file" };

// What the console says in place of advice that names a command or a route.
const ADVICE = [
  [/To see what to delete, run: tunery storage show/g, "See what to delete under Storage."],
  [/To find it, run: tunery storage largest bundles/g, "Bundles are listed under Storage."],
  [/list them with `tunery [^`]+`, and delete some with `tunery [^`]+`/g, "delete some under Storage"],
  [/Delete some with `tunery [^`]+`/g, "Delete some under Storage"],
  [/To check the subscription, run: tunery billing status/g, "Check the payment under Usage."],
  [/To manage it: tunery billing portal/g, "Manage it under Usage."],
  [/To start one: tunery billing checkout/g, "Set up payment under Usage."],
  [/The operator must run: tunery billing setup/g, "Ask the operator to set it up."],
  [/with `tunery keys cap [^`]+`/g, "under Keys"],
  [/with `tunery billing cap DOLLARS`/g, "under Usage"],
  [/Raise it with: tunery jobs resume \S+ --budget DOLLARS/g, "Raise the budget on the job's page, and press Resume."],
  [/Then run: tunery jobs resume \S+/g, "Then press Resume."],
  [/First run: tunery jobs cancel \S+/g, "Cancel it first."],
  [/First run: tunery trainers delete \S+/g, "Delete the trainer first, from the program that uses it."],
  [/Save one with: tunery endpoints set/g, "Save one under Endpoints."],
  [/give it as openenv:\S+/g, "choose “An OpenEnv server” as the environment."],
  [/a model that lists `tools`/g, "a model that can call tools"],
  [/The operator sets that with TUNERY_MAX_LORA_RANK/g, "The operator can raise it"],
  [/to raise TUNERY_ROLLOUT_MEGABYTES/g, "for more room"],
  [/to see `tunery doctor`/g, "to check the machine"],
  [/The operator can set TUNERY_GPU_MEMORY, .*? --min-replicas 0`[^.]*/g, "Ask the operator to make room"],
  [/ Outside an environment, `graders run` .*? --model\./g, ""],
  [/ To read the answer as a job would, give --model\./g, ""],
  [COLUMNS_HINT, " To do so, open the file under Files, and then “Name the columns”."],
  [/upload with `columns\[(\w+)\]=([^`]*)`/g, columnAdvice],
  [/messages: this field is required, as in \{.*?\}\]\}\./g, "no column is known to hold the prompt."],
  [/the template does not use the user's column.*/g, "it does not use the prompt column. Set that to “Automatic”."],
  [/^(?:tasks\.([\w-]+)\.)?((?:training_|validation_)?file)(?=, line |, row |: | is empty)/g, fileName],
  [/(?:one|a model) from GET \/v1\/models/g, "one of those under Models"],
  [/ List your \w+ to find it\./g, ""],
  [/(?<=paused by the alarm )\w+/g, (alarm) => `“${humanize(alarm)}”`],
  [/See GET \/v1\/models/g, "See Models"],
  [/^(?:Input|String|List) should\b/g, "must"],
  [/^must be greater than or equal to/g, "must be at least"],
  [/^must be less than or equal to/g, "must be at most"],
  [/^must be a valid integer\b.*/g, "must be a whole number"],
  [/^must be a valid number\b.*/g, "must be a number"],
  [/^must be a valid boolean\b.*/g, "must be true or false"],
];
// A parameter's name that cannot be an ordinary word or a piece of code, or else the user's own text: a quotation or
// a list of columns.
const NAME_OR_QUOTED =
  /"[^"]*"|“[^”]*”|(?:row|line) has: [^.]*|(?<!\w)'[^']*'|(?<![\w./-])[a-z]+(?:(?:_[a-z]+)+\b(?! ?=|[(/-]|\.\w)|\[\w+\])/g;

/** Rewords a message from the server. `fields` has `[parameter, control]` for each field that is on the screen. */
export function plainWords(message, fields = []) {
  const onScreen = fields.map(([param, control]) => [param, control.ariaLabel]);
  const labels = new Map([...Object.entries(HYPERPARAMETER_LABELS), ...onScreen]);
  const advised = ADVICE.reduce((text, [pattern, replacement]) => text.replace(pattern, replacement), message);
  return advised.replace(NAME_OR_QUOTED, (word) => (labels.has(word) ? `“${labels.get(word)}”` : word));
}

function columnAdvice(_, option, value) {
  const label = `“${COLUMN_LABELS[option]}”`;
  if (value === "NAME") return `choose it under ${label}`;
  return `set ${label} to “${option === "suspect_rows" ? SUSPECT_ROWS[value] : value}”`;
}

function fileName(_, task, param) {
  return task ? `${FILE_LABELS[param]} of the task “${task}”` : FILE_LABELS[param];
}
