// One column of the Playground: a menu of models, and the chosen model's answer with its latency.
//
// The column's title says what kind of model is chosen, and an answer names the model that really gave it.

import { fill, h, redrawOnChange } from "../lib/dom.js";
import { count, milliseconds, servingOption } from "../lib/format.js";
import { plainWords } from "../lib/wording.js";
import { field } from "../components/forms.js";
import { errorMessage } from "../components/problems.js";
import { code, facts, note, panel } from "../components/widgets.js";
import { isAlias, isBaseModel, modelMenu } from "./model_menus.js";
import { streamAnswer } from "./streamed_answer.js";

// Why a deployment in each state does not answer.
const CAUSES = {
  queued: "is waiting to be merged",
  merging: "is still merging",
  starting: "is still starting",
  stopped: "is stopped",
  failing: "has engines that keep failing",
};

/** Returns a column. `known` holds the current `models` and `deployments`. Call `update()` when they change. */
export function playgroundColumn(label, known) {
  const choice = modelMenu({ onchange: clear });
  const chooser = field(label, choice);
  const title = chooser.querySelector("span");
  const status = h("div");
  const showReason = redrawOnChange(status, unreadyNotice);
  const output = h("div.output", { "aria-live": "polite" });
  let running; // aborts the request whose answer is on show

  function clear() {
    running?.abort();
    running = null;
    title.textContent = kindOf(choice.value, known) ?? label;
    fill(output, note("Its answer appears here.")).ariaBusy = null;
    showStatus();
  }

  function showStatus() {
    const deployment = known.deployments.find(({ model }) => model === choice.value);
    showReason({ cause: CAUSES[deployment?.state], reason: deployment?.stop_reason?.message });
  }

  function update() {
    choice.setOptions([["", "None"], ...known.models.map(servingOption)]);
    showStatus();
  }

  function choose(name) {
    if (choice.value === (name || "")) return;
    choice.choose(name || "");
    clear();
  }

  /** Streams the chosen model's answer. It throws only an error that concerns a field of the prompt's form. */
  async function ask(body, stopSignal) {
    clear();
    const mine = new AbortController();
    running = mine;
    const model = choice.value;
    const statesBefore = new Map(known.deployments.map((deployment) => [deployment.model, deployment.state]));
    // Each answer has elements of its own, so one that is no longer on show cannot write under another model.
    const summary = h("div", note("Waiting. A model that is not running has to start first."));
    const reasoning = h("div.reasoning");
    const text = h("div.passage", { dir: "auto", hidden: true });
    let isStandIn = false;
    const onStart = (answering) => {
      isStandIn = statesBefore.has(model) && answering !== model;
      if (isStandIn) title.textContent = `${kindOf(answering, known) ?? "Model"}, in place of the deployment`;
      fill(summary, answeredBy(answering, statesBefore.get(answering), isStandIn));
      text.hidden = false;
    };
    const onText = (delta) => {
      if (delta.reasoning) reasoning.append(delta.reasoning);
      if (delta.content) text.append(delta.content);
    };
    fill(output, summary, reasoning, text).ariaBusy = "true";
    try {
      const signal = AbortSignal.any([stopSignal, mine.signal]);
      const figures = await streamAnswer({ ...body, model }, signal, { onStart, onText });
      if (!isStandIn) summary.prepend(latencyFacts(figures));
    } catch (error) {
      if (text.hidden) fill(summary);
      if (Object.hasOwn(body, error.param ?? "")) {
        summary.append(note("This model refused the request, for the reason above."));
        throw error;
      }
      summary.append(stopSignal.aborted ? note("Stopped.") : errorMessage(error));
    } finally {
      if (running === mine) output.ariaBusy = null;
    }
  }

  update();
  clear();
  return { choice, choose, update, ask, node: panel("", chooser, status, output) };
}

function unreadyNotice({ cause, reason = "" }) {
  const link = h("a", { href: "#/deployments" }, "See Deployments");
  return cause && h("p.notice.warn", `This deployment ${cause}. ${plainWords(reason)} `, link);
}

/** Says what kind of model has this name, or returns null if none has. */
function kindOf(name, { models, deployments }) {
  const deployment = deployments.find((each) => each.model === name);
  if (deployment) return deployment.source_model === deployment.base_model ? "Deployment" : "Merged deployment";
  const model = models.find((each) => each.id === name);
  if (!model) return null;
  if (isAlias(model)) return "Alias";
  return isBaseModel(model) ? "Base model" : "Adapter";
}

/** Says who answered. `state` is that model's state when it was asked, if it is a deployment. */
function answeredBy(model, state, isStandIn) {
  if (!state) {
    const remark = isStandIn && " The deployment did not answer, so there are no times to compare.";
    return note("Answered by ", code(model), " on the shared pool.", remark);
  }
  const remark = state !== "ready" && " It had no replica running, so its times include starting one.";
  return note("Answered by ", code(model), " on its own replicas.", remark);
}

function latencyFacts({ firstToken, betweenTokens, whole, tokens, cutOff }) {
  return facts({
    "First token": milliseconds(firstToken),
    "Between tokens": milliseconds(betweenTokens),
    "Whole answer": milliseconds(whole),
    Tokens: count(tokens) + (cutOff ? ", cut off" : ""),
  });
}
