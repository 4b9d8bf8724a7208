// The Deployments page. A deployment is an adapter merged into its base model, on dedicated replicas.

import { get, getUpTo, route, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { money, plural, servingOption } from "../lib/format.js";
import { poll, refreshPage } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { plainWords } from "../lib/wording.js";
import { announceChange } from "../components/form_drafts.js";
import { actionButton, confirmOrStop, field, fields, form } from "../components/forms.js";
import { badge, code, heading, note, pagedList, panel, table } from "../components/widgets.js";
import { deleteButton, tryLink } from "./model_buttons.js";
import { modelMenu } from "./model_menus.js";
import { readRange, replicaFields, scaleEditor } from "./scaling.js";

const BILLING_CODES = ["monthly_cap_reached", "payment_required"];

const pathOf = (deployment) => route`/deployments/${deployment.id}`;

export async function deployments({ query, signal }) {
  const scale = scaleEditor((deployment) => deployment.model, pathOf);
  const actions = (deployment) => {
    const question = `Delete ${deployment.model} for good? Its billing ends, and ${deployment.source_model} stays.`;
    return h(
      "div.buttons",
      ["ready", "idle"].includes(deployment.state) && tryLink(deployment.model),
      may("full") && deployment.state !== "failed" && actionButton("Scale", () => scale.open(deployment)),
      deleteButton(pathOf(deployment), deployment.model, question),
    );
  };
  const columns = {
    Model: (deployment) => [
      code(deployment.model),
      note("from ", code(deployment.source_model)),
      note(code(deployment.id)),
    ],
    Status: (deployment) => [badge(deployment.state), stateNotes(deployment)],
    Precision: (deployment) => deployment.precision,
    Replicas: (deployment) => [
      `${deployment.ready_replicas}\u00a0running`,
      note(`${deployment.min_replicas} to ${deployment.max_replicas}`),
    ],
    ...(may("train") && { Actions: actions }),
  };
  const empty = "No deployments yet. Merge an adapter into replicas of its own when its latency matters.";
  const draw = (items) => {
    scale.follow(items);
    return table(columns, items, empty);
  };
  const [list, creator] = await Promise.all([
    pagedList(signal, "/deployments", draw),
    may("full") && deploymentForm(signal, query.get("model")),
  ]);
  return [heading("Deployments"), panel("", list), scale.node, creator && panel("New deployment", creator)];
}

function stateNotes({ state, error, stop_reason: stop, waiting_for: waitingFor }) {
  const usageLink = BILLING_CODES.includes(stop?.code) && h("a", { href: "#/usage" }, "See the spending");
  return [
    error && note(plainWords(error.message)),
    stop ? note(plainWords(stop.message), " ", usageLink) : waitingFor && note(`waiting for ${plainWords(waitingFor)}`),
    state === "idle" && note("The next request starts a replica."),
  ];
}

/** Returns the form for a new deployment. `linked` is the adapter that the page's address names, if it names one. */
async function deploymentForm(signal, linked) {
  const choice = modelMenu({ name: "model", required: true });
  const holder = h("div");
  const deploy = async ({ model }) => {
    const range = readRange(holder);
    confirmOrStop(await deploymentQuestion(model, range));
    await send("POST", "/deployments", { model, ...range });
    await refreshPage();
  };
  const noAdapters = note(h("a", { href: "#/models" }, "Train or import an adapter"), " first.");

  async function loadAdapters() {
    const [adapters, models] = await Promise.all([getUpTo(Infinity, "/adapters", {}, 1000), get("/models")]);
    // An adapter that cannot be served is marked but can be chosen, since its merged model needs less memory.
    const marked = new Map(models.data.map((model) => [model.id, servingOption(model).slice(0, 2)]));
    choice.setOptions(adapters.data.map((adapter) => marked.get(adapter.model)).filter(Boolean));
    holder.hidden = !choice.options.length;
    noAdapters.hidden = !holder.hidden;
  }

  await loadAdapters();
  poll(signal, loadAdapters, 10);
  holder.append(
    form({ button: "Deploy", draft: "new deployment" }, deploy, fields(field("Adapter", choice), replicaFields())),
  );
  if (linked) {
    choice.choose(linked);
    announceChange(choice);
    history.replaceState(null, "", "#/deployments"); // the draft now holds the choice, which a reload must not undo
  }
  return [noAdapters, holder];
}

async function deploymentQuestion(model, { min_replicas: least, max_replicas: most }) {
  const [{ prices }, existing] = await Promise.all([get(route`/models/${model}`), getUpTo(1000, "/deployments")]);
  const twins = existing.data.filter((each) => each.source_model === model && each.state !== "failed");
  const size = least === most ? plural(most, "replica") : `between ${least} and ${most} replicas`;
  const hourly = money(Math.round((prices.dedicated_seconds * 3600) / 1e6));
  const warning = twins.length ? `\n\nThis adapter already has ${plural(twins.length, "deployment")}.` : "";
  return `Deploy ${model} on ${size}? Each replica costs ${hourly} an hour while it runs.${warning}`;
}
