// The Deployments page. A deployment is an adapter merged into its base model, on dedicated replicas.

import { get, getUpTo, route, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { modelOption, money, servingOption } from "../lib/format.js";
import { confirmOrStop, field, fields, form, select } from "../components/forms.js";
import { deleteButton, tryLink } from "./model_buttons.js";
import { replicaFields, replicaRange, scalingForm } from "./scaling.js";
import { badge, code, heading, note, pagedList, panel, table } from "../components/widgets.js";

export async function deployments({ query, signal }) {
  const scale = scalingForm(() => list.refresh());
  const columns = {
    Model: (deployment) => [code(deployment.model), note("from ", code(deployment.source_model))],
    Status: (deployment) => [
      badge(deployment.status),
      deployment.error && note(deployment.error.message),
      deployment.waiting_for && note(`waiting for ${deployment.waiting_for}`),
    ],
    Precision: (deployment) => deployment.precision,
    Replicas: (deployment) => [
      `${deployment.ready_replicas} ready`,
      note(`${deployment.min_replicas} to ${deployment.max_replicas}`),
    ],
    Actions: (deployment) =>
      h(
        "div.buttons",
        deployment.status === "ready" && tryLink(deployment.model),
        scale.button(route`/deployments/${deployment.id}`, deployment.model, deployment),
        deleteButton(route`/deployments/${deployment.id}`, deployment.model, () => list),
      ),
  };
  const empty = "No deployments yet. Merge an adapter into replicas of its own when its latency matters.";
  const [list, adapters, models] = await Promise.all([
    pagedList(signal, "/deployments", (items) => table(columns, items, empty)),
    getUpTo(1000, "/adapters", {}, 1000),
    get("/models"),
  ]);
  const deploy = async (values) => {
    const rate = models.data.find((model) => model.id === values.model)?.prices.dedicated_seconds;
    confirmOrStop(`Each replica costs ${money(Math.round((rate * 3600) / 1e6))} an hour while it runs. Deploy?`);
    await send("POST", "/deployments", { model: values.model, ...replicaRange(values) });
    await list.refresh();
  };
  // An adapter that cannot be served is marked but can be chosen, since its merged model needs less memory.
  const marked = new Map(models.data.map((model) => [model.id, servingOption(model).slice(0, 2)]));
  const choice = select(
    adapters.data.map((adapter) => marked.get(adapter.model) ?? modelOption(adapter.model)),
    { name: "model", required: true, value: query.get("model") },
  );
  const createForm = adapters.data.length
    ? form(
        { button: "Deploy", draft: "new deployment" },
        deploy,
        fields(field("Adapter", choice), replicaFields({ min_replicas: 1, max_replicas: 1 })),
      )
    : note("Train or import an adapter first.");
  return [heading("Deployments"), panel("", list), scale.node, panel("New deployment", createForm)];
}
