// The operator's Tenants page: creates and suspends tenants, sets their limits and reissues their keys.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, money, size, time, toMicros } from "../lib/format.js";
import { actionButton, dollarInput, fields, form, input } from "../components/forms.js";
import { badge, code, heading, newKeyNotice, note, pagedList, panel, table } from "../components/widgets.js";

const LIMITS = {
  requests_per_minute: "Requests a minute",
  tokens_per_minute: "Tokens a minute",
  dedicated_replicas: "Dedicated replicas",
};

export async function tenants() {
  const detailBox = h("div", { role: "status" });
  const open = (title, content) => fill(detailBox, panel(title, content)).querySelector("input").focus();
  const showKey = (tenant) => open(`The key of ${tenant.name}`, newKeyNotice(tenant.api_key));
  const change = (tenant, body) => send("PATCH", route`/admin/tenants/${tenant.id}`, body).then(list.refresh);

  async function editLimits(tenant) {
    const stored = await get(route`/admin/tenants/${tenant.id}/storage`);
    const save = async ({ cap, quota, ...limits }) => {
      const numbers = Object.entries(limits).map(([name, value]) => [name, Number(value)]);
      await change(tenant, {
        ...Object.fromEntries(numbers),
        monthly_cap_micros: toMicros(cap),
        storage_quota_bytes: Math.round(quota * 1e9),
      });
      fill(detailBox);
    };
    const cap = {
      value: tenant.monthly_cap_micros == null ? "" : tenant.monthly_cap_micros / 1e6,
      placeholder: "None",
    };
    const boxes = Object.entries(LIMITS).map(([name, label]) =>
      input(label, name, { type: "number", min: 0, value: tenant[name], required: true }),
    );
    const quota = { type: "number", min: 0, step: "any", value: tenant.storage_quota_bytes / 1e9, required: true };
    boxes.push(input("Storage quota in GB", "quota", quota, `It stores ${size(stored.used_bytes)}.`));
    open(
      `The limits of ${tenant.name}`,
      form(
        { button: "Save", draft: `limits of ${tenant.id}` },
        save,
        fields(boxes, dollarInput("Monthly cap in dollars", "cap", cap)),
      ),
    );
  }

  const actions = (tenant) =>
    h(
      "div.buttons",
      actionButton("Limits", () => editLimits(tenant)),
      actionButton(tenant.suspended ? "Resume" : "Suspend", () => change(tenant, { suspended: !tenant.suspended }), {
        question: !tenant.suspended && `Suspend ${tenant.name}? Its keys are refused until you resume it.`,
      }),
      actionButton("Reissue key", () => send("POST", route`/admin/tenants/${tenant.id}/reissue_key`).then(showKey), {
        question: `Revoke every full key of ${tenant.name}, and issue a new one?`,
      }),
    );
  const columns = {
    Tenant: (tenant) => [h("b", tenant.name), note(code(tenant.id))],
    Status: (tenant) => badge(tenant.suspended ? "suspended" : "active"),
    ...Object.fromEntries(Object.entries(LIMITS).map(([name, label]) => [label, (tenant) => count(tenant[name])])),
    "Storage quota": (tenant) => size(tenant.storage_quota_bytes),
    "Monthly cap": (tenant) => money(tenant.monthly_cap_micros),
    Created: (tenant) => time(tenant.created_at),
    Actions: actions,
  };
  const list = await pagedList(null, "/admin/tenants", (items) =>
    table(columns, items, "No tenants yet. Create one below, and sign in with its key to train."),
  );
  const create = async ({ name }) => {
    showKey(await send("POST", "/admin/tenants", { name: name.trim() }));
    await list.refresh();
  };
  return [
    heading("Tenants"),
    panel("", list),
    detailBox,
    panel(
      "New tenant",
      form(
        { button: "Create the tenant", draft: "new tenant", reset: true },
        create,
        fields(input("Name", "name", { required: true, maxlength: 100 })),
      ),
    ),
  ];
}
