// A tenant's keys.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { micros, modelOption, money, time } from "../lib/format.js";
import { action, dollars, field, fields, form, input, select } from "../components/forms.js";
import { badge, code, heading, listing, panel, secret, table } from "../components/widgets.js";

const SCOPES = [
  ["inference", "Only call models"],
  ["full", "Everything"],
];

export async function keys() {
  const status = (key) =>
    key.revoked_at ? "revoked" : key.expires_at && key.expires_at * 1000 < Date.now() ? "expired" : "active";
  const revoke = (key) =>
    action("Revoke", () => send("DELETE", route`/keys/${key.id}`).then(list.refresh), {
      question: `Revoke ${key.name}? Whatever uses it stops at once, and so does a sign-in made with it.`,
    });
  const columns = {
    Name: (key) => key.name,
    Key: (key) => code(`…${key.ends_with}`),
    May: (key) =>
      key.scope === "full"
        ? "Do everything"
        : key.models
          ? ["Call ", key.models.map((model) => [code(model), " "])]
          : "Call any model",
    Status: (key) => badge(status(key)),
    Expires: (key) => time(key.expires_at),
    "Monthly cap": (key) => money(key.monthly_cap_micros),
    Actions: (key) => (key.revoked_at ? null : revoke(key)),
  };
  const [list, models] = await Promise.all([
    listing(null, "/keys", (found) => table(columns, found, "No keys.")),
    get("/models"),
  ]);
  const made = h("div", { role: "status" });
  const create = async ({ name, scope, model, days, cap }) => {
    const expires_at = days ? Math.round(Date.now() / 1000 + days * 86400) : null;
    const key = await send("POST", "/keys", {
      name,
      scope,
      models: model ? [model] : null,
      expires_at,
      monthly_cap_micros: micros(cap),
    });
    fill(made, secret(key.api_key)).querySelector("input").focus();
    await list.refresh();
  };
  const only = select([["", "Any"], ...models.data.map((each) => modelOption(each.id))], { name: "model" });
  const asked = fields(
    input("Name", "name", { required: true, maxlength: 100 }),
    field(
      "It may",
      select(SCOPES, { name: "scope", onchange: (event) => (only.disabled = event.target.value === "full") }),
    ),
    field("Model", only),
    input("Days until it expires", "days", { type: "number", min: 1, placeholder: "Never" }),
    dollars("Monthly cap in dollars", "cap", { placeholder: "None" }),
  );
  return [heading("Keys"), panel("", list), panel("New key", form("Create the key", create, asked), made)];
}
