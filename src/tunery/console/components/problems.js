// Shows errors. One that concerns a field stands under that field, and is worded with the field's label.
//
// A field answers for the API parameter that is its control's `name`, or else for those in its `data-param`, which are
// separated by spaces. The end of a path is enough: "group_size" stands for "method.….hyperparameters.group_size".

import { h } from "../lib/dom.js";
import { plainWords } from "../lib/wording.js";

// The API writes up to five problems in one message, as in "tasks[0].weight: too low; suffix: too long".
const PATH = String.raw`[a-z_][\w.\[\]-]*`;
export const BETWEEN_PROBLEMS = new RegExp(`; (?=${PATH}: )`);
const PROBLEM = new RegExp(`^(${PATH}): (.*)`, "s");
let lastId = 0;

/** An error that the console itself finds in a field. `control` is the field's control, or a labelled group. */
export class FieldError extends Error {
  constructor(control, message) {
    super(message);
    this.control = control;
  }
}

export function errorMessage(error) {
  return h("p.problem", { role: "alert" }, plainWords(error.message));
}

/** Shows each of an error's problems under its field in `form`, or at the end of `scope` if it has none there. */
export function showError(error, scope, form = scope) {
  const labels = fieldsOf(form);
  const problems = error.control ? [{ control: error.control, text: error.message }] : problemsOf(error, labels);
  const placed = problems.filter(({ control }) => control);
  const others = problems.filter(({ control }) => !control).map(({ text }) => text);
  for (const { control, text } of placed) showAtField(control, plainWords(text, labels));
  if (others.length) {
    const message = h("p.problem.of-action", { role: "alert" }, plainWords(others.join("; "), labels));
    scope.appendChild(message).scrollIntoView({ block: "nearest" });
    form.addEventListener("input", () => message.remove(), { once: true });
  }
  placed[0]?.control.focus();
  placed[0]?.control.parentNode.scrollIntoView({ block: "nearest" });
}

/** Removes the errors that earlier actions left in `scope`. Call it when what they describe may have changed. */
export function clearErrors(scope) {
  for (const message of scope.querySelectorAll(".problem.of-action")) message.remove();
  for (const control of scope.querySelectorAll("[aria-invalid]")) markValid(control);
}

function showAtField(control, text) {
  const id = `problem-${++lastId}`;
  const message = h("p.problem.of-action", { id, role: "alert" }, `${control.ariaLabel}: ${text}`);
  control.after(message);
  control.ariaInvalid = "true";
  control.setAttribute("aria-describedby", id);
  for (let folded = control; (folded = folded.parentNode.closest?.("details"));) folded.open = true;
  const remove = () => {
    message.remove();
    markValid(control);
  };
  control.addEventListener("input", remove, { once: true });
}

function markValid(control) {
  control.ariaInvalid = null;
  control.removeAttribute("aria-describedby");
}

/** Returns `[parameter, control]` for each parameter of the fields that are on show in `form`. */
function fieldsOf(form) {
  return [...form.querySelectorAll("[aria-label]:is([name], [data-param])")]
    .filter((control) => !control.closest("[hidden]"))
    .flatMap((control) => (control.dataset.param ?? control.name).split(" ").map((param) => [param, control]));
}

/** Splits an API error into `{control, text}` for each problem. `control` is missing if no field answers for it. */
function problemsOf({ message, param }, fields) {
  if (!param) return [{ text: message }];
  if (!message.startsWith(`${param}: `)) return [{ control: findField(param, fields)?.control, text: message }];
  return message.split(BETWEEN_PROBLEMS).map((problem) => {
    const [, path = param, text = problem] = problem.match(PROBLEM) ?? [];
    const { control, rest } = findField(path, fields) ?? {};
    if (!control) return { text: problem };
    return { control, text: rest ? `${rest}: ${text}` : text };
  });
}

/** Returns the field that answers for the deepest part of `path`, and the `rest` of the path below that part. */
function findField(path, fields) {
  const matches = fields.flatMap(([param, control]) => {
    const start = Math.max(...[".", "["].map((next) => `.${path}.`.lastIndexOf(`.${param}${next}`)));
    return start < 0 ? [] : [{ control, length: param.length, rest: path.slice(start + param.length) }];
  });
  const [best] = matches.sort(
    (first, second) => first.rest.length - second.rest.length || second.length - first.length,
  );
  return best && { control: best.control, rest: best.rest.replace(/^\./, "") };
}
