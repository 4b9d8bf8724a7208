// The Models page: a tenant's adapters, and the base models on offer.

import { get, route, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, money, time } from "../lib/format.js";
import { deleteButton, tryLink } from "./model_buttons.js";
import { code, heading, note, pagedList, panel, table } from "../components/widgets.js";

export async function models() {
  const adapterColumns = {
    Model: (adapter) => code(adapter.model),
    From: (adapter) =>
      adapter.job_id ? h("a", { href: route`#/jobs/${adapter.job_id}` }, `Step ${count(adapter.step)}`) : "An import",
    Rank: (adapter) => count(adapter.rank),
    Size: (adapter) => `${(adapter.bytes / 2 ** 20).toFixed(1)} MB`,
    Created: (adapter) => time(adapter.created_at),
    Actions: (adapter) =>
      h(
        "div.buttons",
        tryLink(adapter.model),
        h("a.button.plain", { href: withQuery("#/deployments", { model: adapter.model }) }, "Deploy"),
        deleteButton(route`/adapters/${adapter.id}`, adapter.model, () => adapters),
      ),
  };
  const baseColumns = {
    Model: (model) => code(model.id),
    Context: (model) => count(model.context_length),
    Tools: (model) => (model.tools ? "Yes" : "No"),
    "Highest rank": (model) => count(model.max_lora_rank),
    Serve: (model) => {
      if (model.cannot_serve) return ["No", note(model.cannot_serve)];
      return model.quantisation ? `Yes, quantised (${model.quantisation})` : "Yes";
    },
    Train: (model) => {
      if (!model.cannot_train) return "Yes";
      return ["No", model.cannot_train !== model.cannot_serve && note(model.cannot_train)];
    },
    "A million tokens in": (model) => money(model.prices.input_tokens),
    "A million tokens out": (model) => money(model.prices.output_tokens),
    "An hour of training": (model) => money(Math.round((model.prices.training_seconds * 3600) / 1e6)),
  };
  const empty = ["No adapters yet. Each checkpoint of a ", h("a", { href: "#/jobs/new" }, "job"), " is an adapter."];
  const [adapters, allModels] = await Promise.all([
    pagedList(null, "/adapters", (items) => table(adapterColumns, items, empty)),
    get("/models"),
  ]);
  const bases = allModels.data.filter((model) => model.id === model.base_model);
  return [
    heading("Models"),
    panel("Your adapters", adapters),
    panel("Base models", table(baseColumns, bases, "The operator offers none.")),
  ];
}
