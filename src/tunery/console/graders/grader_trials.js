// The panels that try a saved grader, as it stands in its editor: on one answer, and in an audit.

import { send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { score } from "../lib/format.js";
import { field, form } from "../components/forms.js";
import { keepDraft } from "../components/form_drafts.js";
import { showError } from "../components/problems.js";
import { textBlock } from "../components/transcript.js";
import { facts, note, notice, panel } from "../components/widgets.js";
import { fileChooser } from "../files/file_chooser.js";
import { blameGrader } from "./grader_chooser.js";
import { readJsonObject } from "./grader_editor.js";
import { auditResult } from "./grader_results.js";

/** `subject.read()` gives the grader to try, and `subject.editor` is the element in which it is edited. */
export function tryPanel(name, subject) {
  const answer = h("textarea", { rows: 3, "data-param": "model_sample" });
  const row = h("textarea.source", { rows: 3, spellcheck: "false", placeholder: '{"answer": "42"}', name: "item" });
  const body = () => ({ model_sample: answer.value, item: row.value.trim() ? readJsonObject(row) : {} });
  const trial = { button: "Try", path: "/fine_tuning/alpha/graders/run", body, show: runResult };
  return panel(
    "Try it on an answer",
    trialForm(`try ${name}`, trial, subject, [
      field("Answer", answer),
      field("Row", row, "The fields of the dataset's row that the grader reads, as JSON."),
    ]),
  );
}

export async function auditPanel(name, subject, signal) {
  const file = await fileChooser("Data", { param: "file", signal });
  const body = async () => {
    await file.checked();
    return { file: file.read() };
  };
  const trial = { button: "Audit", path: "/graders/audit", body, show: auditResult };
  return panel(
    "Audit it",
    note("An audit looks for poor answers that the grader would score well, and checks it against your marks."),
    trialForm(`audit ${name}`, trial, subject, file),
  );
}

/** Returns a form and its result, which lasts only until the form or the grader is changed. Its draft outlasts a trial. */
function trialForm(draftName, { button, path, body, show }, subject, controls) {
  const result = h("div", { "aria-live": "polite" });
  let changes = 0;
  const run = async () => {
    fill(result);
    const request = { ...(await body()), grader: subject.read() };
    const changesAtStart = changes;
    try {
      const outcome = await send("POST", path, request).catch(blameGrader);
      fill(result, changes === changesAtStart ? show(outcome) : note(`This changed meanwhile. Press ${button} again.`));
    } catch (error) {
      if (!/^grader\b/.test(error.param)) throw error;
      showError(error, subject.editor); // the editor is outside this form, so the form would not find its fields
    }
  };
  const node = form({ button }, run, controls);
  keepDraft(draftName, node);
  const forget = () => {
    changes++;
    fill(result);
    for (const problem of node.querySelectorAll(":scope > .problem")) problem.remove();
  };
  for (const part of [node, subject.editor]) part.addEventListener("input", forget);
  return [node, result];
}

function runResult({ reward, sub_rewards: parts, metadata }) {
  const section = (title, text, kind) => text && h("div.turn", h("span.role", title), textBlock(text, kind));
  const verdict = reward == null ? "The grader gave this answer no score." : ["Score ", h("b.score", score(reward))];
  return [
    metadata.error ? notice("bad", `The grader failed. ${metadata.error}`) : h("p", verdict),
    facts(
      Object.entries(parts).map(([name, value]) => [name, score(value)]),
      "parts",
    ),
    section("judge", metadata.reasoning, "reasoning"),
    section("printed", metadata.output),
    metadata.warnings.map((warning) => notice("warn", warning)),
  ];
}
