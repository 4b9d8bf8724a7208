// Merged deployments.

import { get, getUpTo, route, send } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { modelOption, money } from "../lib/format.js";
import { field, fields, form, select } from "../components/forms.js";
import { badge, code, heading, listing, note, panel, table } from "../components/widgets.js";
import { deleteButton, tryLink } from "./models.js";
import { replicaFields, replicaRange, scaling } from "./pools.js";

export async function deployments({ query, signal }) {
  const scale = scaling(() => list.refresh());
  const columns = {
    Model: (each) => [code(each.model), note("from ", code(each.source_model))],
    Status: (each) => [
      badge(each.status),
      each.error && note(each.error.message),
      each.waiting_for && note(`for ${each.waiting_for}`),
    ],
    Precision: (each) => each.precision,
    Replicas: (each) => [`${each.ready_replicas} ready`, note(`${each.min_replicas} to ${each.max_replicas}`)],
    Actions: (each) =>
      h(
        "div.buttons",
        each.status === "ready" && tryLink(each.model),
        scale.button(route`/deployments/${each.id}`, each.model, each),
        deleteButton(route`/deployments/${each.id}`, each.model, () => list),
      ),
  };
  const empty = "No deployments yet. Merge an adapter into replicas of its own when its latency matters.";
  const [list, adapters, models] = await Promise.all([
    listing(signal, "/deployments", (found) => table(columns, found, empty)),
    getUpTo(1000, "/adapters", {}, 1000),
    get("/models"),
  ]);
  const deploy = async (values) => {
    const rate = models.data.find((each) => each.id === values.model)?.prices.dedicated_seconds;
    if (!confirm(`Each replica costs ${money(Math.round((rate * 3600) / 1e6))} an hour while it runs. Deploy?`)) return;
    await send("POST", "/deployments", { model: values.model, ...replicaRange(values) });
    await list.refresh();
  };
  const choice = select(
    adapters.data.map((each) => modelOption(each.model)),
    { name: "model", required: true, value: query.get("model") },
  );
  const creating = adapters.data.length
    ? form("Deploy", deploy, fields(field("Adapter", choice), replicaFields({ min_replicas: 1, max_replicas: 1 })))
    : note("Train or import an adapter first.");
  return [heading("Deployments"), panel("", list), scale.node, panel("New deployment", creating)];
}
