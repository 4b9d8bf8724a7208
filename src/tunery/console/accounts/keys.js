// The Keys page: lists, creates and revokes a tenant's API keys.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { money, servingOption, time, toMicros } from "../lib/format.js";
import { actionButton, dollarInput, field, fields, form, input, select } from "../components/forms.js";
import { badge, code, heading, newKeyNotice, pagedList, panel, table } from "../components/widgets.js";

const SCOPES = [
  ["inference", "Only call models"],
  ["full", "Everything"],
];

export async function keys() {
  const status = (key) => {
    if (key.revoked_at) return "revoked";
    return key.expires_at && key.expires_at * 1000 < Date.now() ? "expired" : "active";
  };
  const revoke = (key) =>
    actionButton("Revoke", () => send("DELETE", route`/keys/${key.id}`).then(list.refresh), {
      question: `Revoke ${key.name}? Whatever uses it stops at once, and so does a sign-in made with it.`,
    });
  const columns = {
    Name: (key) => key.name,
    Key: (key) => code(`…${key.ends_with}`),
    Permissions: (key) => {
      if (key.scope === "full") return "Do everything";
      return key.models ? ["Call ", key.models.map((model) => [code(model), " "])] : "Call any model";
    },
    Status: (key) => badge(status(key)),
    Expires: (key) => time(key.expires_at),
    "Monthly cap": (key) => money(key.monthly_cap_micros),
    Actions: (key) => (key.revoked_at ? null : revoke(key)),
  };
  const [list, models] = await Promise.all([
    pagedList(null, "/keys", (items) => table(columns, items, "No keys.")),
    get("/models"),
  ]);
  const newKeyBox = h("div", { role: "status" });
  const create = async ({ name, scope, model, days, cap }) => {
    const expires_at = days ? Math.round(Date.now() / 1000 + days * 86400) : null;
    const key = await send("POST", "/keys", {
      name,
      scope,
      models: model ? [model] : null,
      expires_at,
      monthly_cap_micros: toMicros(cap),
    });
    fill(newKeyBox, newKeyNotice(key.api_key)).querySelector("input").focus();
    await list.refresh();
  };
  const modelSelect = select([["", "Any"], ...models.data.map(servingOption)], { name: "model" });
  const formFields = fields(
    input("Name", "name", { required: true, maxlength: 100 }),
    field(
      "Permissions",
      select(SCOPES, { name: "scope", onchange: (event) => (modelSelect.disabled = event.target.value === "full") }),
    ),
    field("Model", modelSelect),
    input("Days until it expires", "days", { type: "number", min: 1, placeholder: "Never" }),
    dollarInput("Monthly cap in dollars", "cap", { placeholder: "None" }),
  );
  return [
    heading("Keys"),
    panel("", list),
    panel("New key", form({ button: "Create the key", draft: "new key", reset: true }, create, formFields), newKeyBox),
  ];
}
