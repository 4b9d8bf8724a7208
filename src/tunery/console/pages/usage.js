// What a tenant has used in a month, and its cap.

import { get, request, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, micros, money, words } from "../lib/format.js";
import { action, attempt, dollars, field, form, select } from "../components/forms.js";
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
  const [summary, lines] = [h("div"), h("div")];
  const account = await get("/billing");
  const monthStart = (back) => Date.UTC(Number(account.month.slice(0, 4)), account.month.slice(5) - 1 - back) / 1000;
  const months = Array.from({ length: 12 }, (_, back) => [
    back,
    new Date(monthStart(back) * 1000).toISOString().slice(0, 7),
  ]);
  const [month, grouping] = [months, Object.keys(GROUPINGS)].map((options) =>
    select(options, { onchange: (event) => attempt(event.target, load) }),
  );
  const wanted = () => ({
    start_time: monthStart(month.value),
    end_time: monthStart(month.value - 1),
    group_by: grouping.value,
  });

  async function load() {
    const columns = {
      ...GROUPINGS[grouping.value],
      Model: (line) => code(line.model),
      Meter: (line) => words(line.meter),
      Quantity: (line) => (line.meter === "adjustments" ? null : count(line.quantity)),
      Amount: (line) => money(line.amount_micros),
    };
    const { data, total_micros: total } = await get("/usage", wanted());
    fill(
      lines,
      table(columns, data, "Nothing was used in this month."),
      data.length > 0 && h("p.total", `Total: ${money(total)}`),
    );
  }

  async function download() {
    const href = URL.createObjectURL(await (await request("GET", "/usage/export", { query: wanted() })).blob());
    h("a", { href, download: `usage-${months[month.value][1]}.csv` }).click();
    URL.revokeObjectURL(href);
  }

  function summarise(now) {
    const limit = (cap) => (cap == null ? null : money(cap));
    const figures = {
      "Spent this month": money(now.spent_micros),
      "Your cap": limit(now.monthly_cap_micros) ?? "None",
      "The operator's cap": limit(now.operator_cap_micros),
      Subscription: now.subscription && words(now.subscription),
    };
    fill(summary, now.blocked && h("p.notice.bad", now.blocked), facts(figures, "headlines"));
  }

  const setCap = async ({ cap }) => summarise(await send("PATCH", "/billing", { monthly_cap_micros: micros(cap) }));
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
      account.subscription && h("div.buttons", action(subscribed ? "Manage payment" : "Set up payment", pay)),
    ),
    summary,
    panel(
      "",
      h("div.beside", field("Month, in UTC", month), field("By", grouping), action("Download CSV", download)),
      lines,
    ),
    panel(
      "Monthly cap",
      form(
        "Set the cap",
        setCap,
        h("div.beside", dollars("Dollars", "cap", cap, "At the cap, requests are refused and jobs pause.")),
      ),
    ),
  ];
}
