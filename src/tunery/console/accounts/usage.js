// The Usage page: what a tenant has used in a month, its monthly cap, and the link to payment.

import { get, request, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, humanize, money, toMicros } from "../lib/format.js";
import { actionButton, dollarInput, field, form, runAndShowError, select } from "../components/forms.js";
import { code, facts, heading, panel, table } from "../components/widgets.js";

const GROUPINGS = {
  model: {},
  day: { Day: (line) => line.day },
  job: {
    Job: ({ job_id: id }) => (id?.startsWith("ftjob-") ? h("a", { href: route`#/jobs/${id}` }, code(id)) : code(id)),
  },
  key: { Key: (line) => line.key_name || line.key_id || null },
};

export async function usage() {
  const summary = h("div");
  const lines = h("div");
  const account = await get("/billing");
  const monthStart = (monthsAgo) =>
    Date.UTC(Number(account.month.slice(0, 4)), account.month.slice(5) - 1 - monthsAgo) / 1000;
  const months = Array.from({ length: 12 }, (_, monthsAgo) => [
    monthsAgo,
    new Date(monthStart(monthsAgo) * 1000).toISOString().slice(0, 7),
  ]);
  const [month, grouping] = [months, Object.keys(GROUPINGS)].map((options) =>
    select(options, { onchange: (event) => runAndShowError(event.target, load) }),
  );
  const usageQuery = () => ({
    start_time: monthStart(month.value),
    end_time: monthStart(month.value - 1),
    group_by: grouping.value,
  });

  async function load() {
    const columns = {
      ...GROUPINGS[grouping.value],
      Model: (line) => code(line.model),
      Meter: (line) => humanize(line.meter),
      Quantity: (line) => (line.meter === "adjustments" ? null : count(line.quantity)),
      Amount: (line) => money(line.amount_micros),
    };
    const { data, total_micros: total } = await get("/usage", usageQuery());
    fill(
      lines,
      table(columns, data, "Nothing was used in this month."),
      data.length > 0 && h("p.total", `Total: ${money(total)}`),
    );
  }

  async function download() {
    const href = URL.createObjectURL(await (await request("GET", "/usage/export", { query: usageQuery() })).blob());
    h("a", { href, download: `usage-${months[month.value][1]}.csv` }).click();
    URL.revokeObjectURL(href);
  }

  function summarise(status) {
    const limit = (cap) => (cap == null ? null : money(cap));
    const figures = {
      "Spent this month": money(status.spent_micros),
      "Your cap": limit(status.monthly_cap_micros) ?? "None",
      "The operator's cap": limit(status.operator_cap_micros),
      Subscription: status.subscription && humanize(status.subscription),
    };
    fill(summary, status.blocked && h("p.notice.bad", status.blocked), facts(figures, "headlines"));
  }

  const setCap = async ({ cap }) => summarise(await send("PATCH", "/billing", { monthly_cap_micros: toMicros(cap) }));
  const subscribed = ["active", "past_due"].includes(account.subscription);
  const pay = async () =>
    location.assign((await send("POST", subscribed ? "/billing/portal" : "/billing/checkout")).url);
  const cap = {
    value: account.monthly_cap_micros == null ? "" : account.monthly_cap_micros / 1e6,
    placeholder: "None",
  };
  summarise(account);
  await load();
  return [
    heading(
      "Usage",
      account.subscription && h("div.buttons", actionButton(subscribed ? "Manage payment" : "Set up payment", pay)),
    ),
    summary,
    panel(
      "",
      h("div.beside", field("Month, in UTC", month), field("By", grouping), actionButton("Download CSV", download)),
      lines,
    ),
    panel(
      "Monthly cap",
      form(
        { button: "Set the cap", draft: "monthly cap" },
        setCap,
        h("div.beside", dollarInput("Dollars", "cap", cap, "At the cap, requests are refused and jobs pause.")),
      ),
    ),
  ];
}
