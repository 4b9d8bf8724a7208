// Estimates the job, and starts it once the server has checked it.

import { ApiError, newIdempotencyKey, request, route, send } from "../lib/api.js";
import { same } from "../lib/comparing.js";
import { fill, h } from "../lib/dom.js";
import { count, duration, roughMoney } from "../lib/format.js";
import { session } from "../lib/session.js";
import { announceChange, valuesOf } from "../components/form_drafts.js";
import { actionButton, confirmOrStop } from "../components/forms.js";
import { BETWEEN_PROBLEMS, clearErrors } from "../components/problems.js";
import { facts, note, panel } from "../components/widgets.js";
import { filesChecked } from "../files/file_chooser.js";
import { unseenControl } from "./field_types.js";

const ESTIMATES = "/fine_tuning/estimates";
const CHECK_SECONDS = 30;
const IN_DOUBT = "You pressed Start earlier, and the job may exist. Pressing it again will not make a second one.";

/** Returns the last panel of `page`. `onStarted(job, values)` is given the `valuesOf(page)` that were sent. */
export function startPanel(page, form, signal, onStarted) {
  const estimateBox = h("div", { "aria-live": "polite" });
  const statusBox = h("div", { "aria-live": "polite" });
  // The draft holds the idempotency key from the first press of Start until the job is known, even through a reload.
  const startKey = unseenControl("Idempotency key", null);
  let inDoubt = false; // whether a job may already have been made with that key
  let starting = false;
  let hasLoneError = false;

  function setKey(key) {
    startKey.value = key;
    announceChange(startKey);
  }

  function showDoubt() {
    fill(statusBox, inDoubt && h("p.notice.warn", IN_DOUBT));
  }

  /** Gets the form's estimate from `ask(body)`, and shows it. Throws if the form changes meanwhile. */
  async function estimate(ask) {
    const body = form.read();
    const pointAtFields = form.errorPointer();
    const outcome = await ask(body).catch(pointAtFields);
    if (!same(body, form.read())) throw new Error("The form changed meanwhile. Try again.");
    if (outcome instanceof Error) throw outcome;
    fill(estimateBox, estimateResult(outcome));
  }

  async function check({ anyway }) {
    try {
      if (!anyway) form.requireWorkingGraders();
      await estimate(checkedEstimate);
    } catch (error) {
      if (error.code === "fails_on_every_answer") {
        startAnyway.hidden = false; // the answers were made up, and the model's own may do better
        if (anyway) return;
      }
      if (!(error.status >= 500) || signal.aborted) throw error;
      confirmOrStop(`The job could not be checked. ${error.message}\n\nStart it unchecked?`);
    }
  }

  async function create() {
    const values = valuesOf(page);
    const pointAtFields = form.errorPointer();
    try {
      const response = await request("POST", "/fine_tuning/jobs", {
        body: form.read(),
        idempotencyKey: startKey.value,
      });
      onStarted(await response.json(), values);
    } catch (error) {
      inDoubt ||= !(error.status >= 400 && error.status < 500);
      const isKeyUsed = error.code === "idempotency_key_reused";
      if (isKeyUsed || (error.status === 404 && !error.param)) inDoubt = false; // a 404 is for its job, now deleted
      if (isKeyUsed) return alreadyStarted(error);
      throw pointAtFields(error);
    }
    inDoubt = true; // the key stays, in case Start is pressed again while the job's page loads
  }

  async function start({ anyway = false } = {}) {
    if (starting) return;
    form.read(); // what is wrong with a field comes before what an audit found
    starting = true;
    if (!startKey.value) setKey(newIdempotencyKey());
    fill(statusBox, note("Checking the data and the grader…"));
    try {
      await check({ anyway });
      fill(statusBox, await create());
    } catch (error) {
      showDoubt();
      throw error;
    } finally {
      // A user who has left may be typing into a later copy of this page, unless they left by being signed out.
      if (!inDoubt && !(signal.aborted && session.signedIn)) setKey(null);
      starting = false;
    }
  }

  /** Runs an action. A lone error may have its cause in any field, so the next edit anywhere removes it. */
  async function act(action) {
    await filesChecked(page);
    await action().catch((error) => {
      hasLoneError = !BETWEEN_PROBLEMS.test(error.message);
      throw error;
    });
  }

  function forgetResults() {
    fill(estimateBox);
    startAnyway.hidden = true;
    if (hasLoneError) clearErrors(page);
    hasLoneError = false;
  }

  page.addEventListener("input", (event) => {
    if (event.target !== startKey) return forgetResults();
    if (starting) return;
    inDoubt = Boolean(startKey.value); // a draft was restored or discarded
    showDoubt();
  });
  const startAnyway = actionButton("Start anyway", () => act(() => start({ anyway: true })), { hidden: true });
  const buttons = [
    actionButton("Estimate", () => act(() => estimate(plainEstimate))),
    actionButton("Start the job", () => act(start), { kind: "primary" }),
    startAnyway,
  ];
  return panel("Estimate and start", estimateBox, h("div.buttons", buttons), statusBox, startKey);
}

async function checkedEstimate(body) {
  const signal = AbortSignal.timeout(CHECK_SECONDS * 1000);
  try {
    return await (await request("POST", ESTIMATES, { body, query: { check: true }, signal })).json();
  } catch (error) {
    if (!signal.aborted) throw error;
    throw new ApiError(504, { message: `It took more than ${CHECK_SECONDS} seconds, as it may with a large file.` });
  }
}

/** Estimates without trying the graders. */
async function plainEstimate(body) {
  try {
    return await send("POST", ESTIMATES, body);
  } catch (error) {
    if (!error.param || error.param.endsWith("_file")) throw error;
    return checkedEstimate(body); // its refusal also says which task's grader or environment is at fault
  }
}

function alreadyStarted(error) {
  const [id] = error.message.match(/ftjob-\w+/) ?? [];
  return h(
    "p.notice.warn",
    { role: "alert" },
    "Your earlier press of Start did start ",
    h("a", { href: id ? route`#/jobs/${id}` : "#/jobs" }, "a job"),
    ", without the changes that you have made since. Press Start again if you want a second job with them.",
  );
}

function estimateResult(estimate) {
  const high = estimate.high_micros > 1.1 * estimate.amount_micros ? roughMoney(estimate.high_micros) : null;
  const billed = estimate.compute === "shared" ? "a shared pool's work" : "dedicated compute";
  const gpus = estimate.gpus > 1 ? `, added up over ${estimate.gpus} GPUs` : "";
  const figures = {
    Cost: `about ${roughMoney(estimate.amount_micros)}`,
    "If every answer is cut off": high,
    Time: `about ${duration(estimate.seconds)}`,
    "Billed for": `about ${duration(estimate.training_seconds)} of ${billed}${gpus}`,
    Steps: count(estimate.steps),
  };
  return [facts(figures), estimate.notes.map((text) => note(text))];
}
