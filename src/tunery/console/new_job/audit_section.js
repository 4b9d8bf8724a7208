// A task's audit, which is on show for only as long as the data, the grader and the environment are those audited.

import { ApiError, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { actionButton } from "../components/forms.js";
import { filesChecked } from "../files/file_chooser.js";
import { auditResult } from "../graders/grader_results.js";
import { pointAtFields } from "./error_paths.js";

/** Returns the button and the result. `key` is the task's, and the other argument holds its choosers. */
export function auditSection(key, { training, grader, environment }) {
  const resultBox = h("div", { "aria-live": "polite" });
  const readBody = () => ({ file: training.read(), environment: environment.read(), grader: grader.read() });
  let shown = null; // the `audit`, and the JSON of the `body` that it was asked with

  function isCurrent(body) {
    try {
      return JSON.stringify(readBody()) === body;
    } catch {
      return false;
    }
  }

  function show(result) {
    shown = result;
    fill(resultBox, shown && auditResult(shown.audit));
  }

  async function runAudit() {
    await filesChecked(training.parentNode);
    const body = readBody();
    const audit = await send("POST", "/graders/audit", body).catch((error) => {
      show(null);
      throw pointAtFields(withWholeField(error, body), { tasks: [{ key, name: "" }] });
    });
    if (!isCurrent(JSON.stringify(body))) throw new Error("The data or the grader changed meanwhile. Audit it again.");
    show({ audit, body: JSON.stringify(body) });
  }

  function requireWorkingGrader() {
    if (!shown?.audit.failed_on_every_answer || !isCurrent(shown.body)) return;
    const message = "it failed on every answer in the audit below, so the job could learn nothing. Mend it first.";
    throw new ApiError(400, { message, param: `${key}.grader`, code: "fails_on_every_answer" });
  }

  for (const part of [training, grader, environment])
    part.addEventListener("input", () => shown && !isCurrent(shown.body) && show(null));
  const node = h("section", actionButton("Audit the grader", runAudit), resultBox);
  return Object.assign(node, { requireWorkingGrader });
}

/** An audit's error may name only a judge's model, an endpoint or a URL. This makes it name the field that has it. */
function withWholeField(error, { environment }) {
  if (!["model", "endpoint", "url"].includes(error.param)) return error;
  const address = environment?.url ?? environment?.endpoint;
  return Object.assign(error, { param: address && error.message.includes(address) ? "environment" : "grader" });
}
