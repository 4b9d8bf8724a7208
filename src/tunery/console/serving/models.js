// The Models page: a tenant's adapters, the form that imports one, and the base models on offer.

import { get, route, withQuery } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { count, money, size, time } from "../lib/format.js";
import { poll } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { plainWords } from "../lib/wording.js";
import { code, heading, note, pagedList, panel, table } from "../components/widgets.js";
import { adapterImport } from "./adapter_import.js";
import { deleteButton, tryLink } from "./model_buttons.js";
import { isBaseModel } from "./model_menus.js";

export async function models({ signal }) {
  const actions = (adapter) =>
    h(
      "div.buttons",
      tryLink(adapter.model),
      may("full") && h("a.button.plain", { href: withQuery("#/deployments", { model: adapter.model }) }, "Deploy"),
      deleteButton(route`/adapters/${adapter.id}`, adapter.model),
    );
  const adapterColumns = {
    Model: (adapter) => code(adapter.model),
    From: (adapter) =>
      adapter.job_id ? h("a", { href: route`#/jobs/${adapter.job_id}` }, `Step ${count(adapter.step)}`) : "An import",
    Rank: (adapter) => count(adapter.rank),
    Size: (adapter) => size(adapter.bytes),
    Created: (adapter) => time(adapter.created_at),
    ...(may("train") && { Actions: actions }),
  };
  const baseColumns = {
    Model: (model) => code(model.id),
    Context: (model) => count(model.context_length),
    Tools: (model) => (model.tools ? "Yes" : "No"),
    "Highest rank": (model) => count(model.max_lora_rank),
    Serve: (model) => {
      if (model.cannot_serve) return ["No", note(plainWords(model.cannot_serve))];
      return model.quantisation ? `Yes, quantised (${model.quantisation})` : "Yes";
    },
    Train: (model) => {
      if (!model.cannot_train) return "Yes";
      return ["No", model.cannot_train !== model.cannot_serve && note(plainWords(model.cannot_train))];
    },
    "A million tokens in": (model) => money(model.prices.input_tokens),
    "A million tokens out": (model) => money(model.prices.output_tokens),
    "A GPU-hour of training": (model) => money(Math.round((model.prices.training_seconds * 3600) / 1e6)),
  };
  const empty = [
    "No adapters yet. Each checkpoint of a ",
    h("a", { href: may("train") ? "#/jobs/new" : "#/jobs" }, "job"),
    " is an adapter.",
  ];
  const loadBases = async () => (await get("/models")).data.filter(isBaseModel);
  const [adapters, bases] = await Promise.all([
    pagedList(signal, "/adapters", (items) => table(adapterColumns, items, empty)),
    loadBases(),
  ]);
  const importer = may("train") && adapterImport(bases);
  const baseTable = h("div");
  const showBases = redrawOnChange(baseTable, (items) => {
    if (importer) importer.offer(items);
    return table(baseColumns, items, "The operator offers none.");
  });
  showBases(bases);
  poll(signal, () => loadBases().then(showBases), 10);
  return [
    heading("Models"),
    panel("Your adapters", adapters),
    importer && panel("Import an adapter", importer.node),
    panel("Base models", baseTable),
  ];
}
