// The operator's pools, and the form that scales one.

import { route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { action, fields, form, input } from "../components/forms.js";
import { badge, code, heading, listing, note, panel, table } from "../components/widgets.js";

export function replicaFields({ min_replicas, max_replicas }) {
  return [
    input("Fewest replicas", "least", { type: "number", min: 0, value: min_replicas, required: true }),
    input("Most replicas", "most", { type: "number", min: 1, value: max_replicas, required: true }),
  ];
}

export function replicaRange({ least, most }) {
  return { min_replicas: Number(least), max_replicas: Number(most) };
}

/** Each `button` opens its form in `node`. */
export function scaling(changed) {
  const node = h("div");
  const open = (path, name, range) => {
    const save = (values) => send("PATCH", path, replicaRange(values)).then(() => (fill(node), changed()));
    fill(node, panel(`Scale ${name}`, form("Save", save, fields(replicaFields(range)))))
      .querySelector("input")
      .focus();
  };
  return { node, button: (...which) => action("Scale", () => open(...which)) };
}

export async function pools({ signal }) {
  const scale = scaling(() => list.refresh());
  const replica = (each) => h("div", badge(each.status), each.waiting_for && note(`for ${each.waiting_for}`));
  const columns = {
    Pool: (each) => [
      code(each.base_model),
      note(each.deployment_id ? ["dedicated to ", code(each.deployment_id)] : "shared"),
    ],
    Replicas: (each) => [
      each.replicas.length ? each.replicas.map(replica) : "None",
      each.error && h("p.notice.bad", each.error),
    ],
    Range: (each) => `${each.min_replicas} to ${each.max_replicas}`,
    Requests: (each) => count(each.requests),
    "Adapters loaded": (each) => count(new Set(each.replicas.flatMap((one) => one.adapters)).size),
    Pinned: (each) => count(each.pinned.length),
    Actions: (each) =>
      each.deployment_id ? null : scale.button(route`/admin/pools/${each.id}`, each.base_model, each),
  };
  const list = await listing(signal, "/admin/pools", (found) =>
    table(columns, found, "No pools yet. A model's first request starts one."),
  );
  return [heading("Pools"), panel("", list), scale.node];
}
