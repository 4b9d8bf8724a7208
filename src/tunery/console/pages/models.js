// A tenant's adapters, and the base models on offer.

import { get, route, send, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, money, time } from "../lib/format.js";
import { action } from "../components/forms.js";
import { code, heading, listing, panel, table } from "../components/widgets.js";

export function tryLink(model) {
  return h("a.button.plain", { href: withQuery("#/playground", { model }) }, "Try");
}

/** `list` gives the listing that held the item. */
export function deleteButton(path, name, list) {
  return action("Delete", () => send("DELETE", path).then(() => list().refresh()), {
    question: `Delete ${name} for good?`,
  });
}

export async function models() {
  const own = {
    Model: (each) => code(each.model),
    From: (each) =>
      each.job_id ? h("a", { href: route`#/jobs/${each.job_id}` }, `Step ${count(each.step)}`) : "An import",
    Rank: (each) => count(each.rank),
    Size: (each) => `${(each.bytes / 2 ** 20).toFixed(1)} MB`,
    Created: (each) => time(each.created_at),
    Actions: (each) =>
      h(
        "div.buttons",
        tryLink(each.model),
        h("a.button.plain", { href: withQuery("#/deployments", { model: each.model }) }, "Deploy"),
        deleteButton(route`/adapters/${each.id}`, each.model, () => adapters),
      ),
  };
  const offered = {
    Model: (each) => code(each.id),
    Context: (each) => count(each.context_length),
    Tools: (each) => (each.tools ? "Yes" : "No"),
    "A million tokens in": (each) => money(each.prices.input_tokens),
    "A million tokens out": (each) => money(each.prices.output_tokens),
    "An hour of training": (each) => money(Math.round((each.prices.training_seconds * 3600) / 1e6)),
  };
  const empty = ["No adapters yet. Each checkpoint of a ", h("a", { href: "#/jobs/new" }, "job"), " is one."];
  const [adapters, all] = await Promise.all([
    listing(null, "/adapters", (found) => table(own, found, empty)),
    get("/models"),
  ]);
  const bases = all.data.filter((each) => each.id === each.base_model);
  return [
    heading("Models"),
    panel("Your adapters", adapters),
    panel("Base models", table(offered, bases, "The operator offers none.")),
  ];
}
