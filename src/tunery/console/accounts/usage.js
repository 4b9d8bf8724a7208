// The Usage page: what a tenant has used in a month, its monthly cap, and the link to payment.

import { get, request, send, withQuery } from "../lib/api.js";
import { h, redrawOnChange, saveAs } from "../lib/dom.js";
import { humanize, money, time, toMicros } from "../lib/format.js";
import { latestOnly, poll, refreshPage } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { actionButton, field, form, select } from "../components/forms.js";
import { facts, heading, notice, panel } from "../components/widgets.js";
import { capInput, capText } from "./account_forms.js";
import { GROUPINGS, usageTables } from "./usage_tables.js";

const MONTHS_LISTED = 12;

export async function usage({ query, signal }) {
  const account = await get("/billing");
  const months = Array.from({ length: MONTHS_LISTED }, (_, monthsAgo) => addMonths(account.month, -monthsAgo));
  const month = select([...months.entries()], { onchange: choose });
  const grouping = select(Object.keys(GROUPINGS), { onchange: choose });
  month.selectedIndex = Math.max(0, months.indexOf(query.get("month")));
  grouping.selectedIndex = Math.max(0, Object.keys(GROUPINGS).indexOf(query.get("by")));
  const chosen = () => ({ month: months[month.value], by: grouping.value });

  const payment = h("div.buttons");
  const summary = h("div");
  const lines = h("div");
  const cap = may("full") && capForm(account);
  const showPayment = redrawOnChange(payment, paymentButton);
  const showSummary = redrawOnChange(summary, headlines);
  const showLines = redrawOnChange(lines, (loaded) => (loaded ? usageTables(...loaded) : h("p.empty", "Loading…")));
  const totalsButton = actionButton("Download totals", () => download(chosen(), { keyTotals: true }));

  const refresh = latestOnly(
    () => load(chosen()),
    ({ account, report, by }) => {
      showPayment(account.subscription);
      showSummary(account);
      showLines([report, by]);
      totalsButton.hidden = by !== "key";
      if (cap) cap.draft.follow({ cap: capText(account.monthly_cap_micros) });
    },
  );

  /** Removes the rows at once, because they belong to the earlier choice. After a failure, polling loads the new ones. */
  function choose() {
    history.replaceState(null, "", withQuery("#/usage", chosen()));
    showLines(null);
    refresh().catch(refreshPage);
  }

  await refresh();
  poll(signal, refresh, 5);
  const downloadButton = actionButton("Download CSV", () => download(chosen()));
  return [
    heading("Usage", payment),
    summary,
    panel(
      "",
      h("div.beside", field("Month, in UTC", month), field("By", grouping), downloadButton, totalsButton),
      lines,
    ),
    cap && panel("Monthly cap", cap),
  ];
}

/** Returns the month that is `number` months after `month`. Both are written as in 2026-03. */
function addMonths(month, number) {
  const date = new Date(month);
  date.setUTCMonth(date.getUTCMonth() + number);
  return date.toISOString().slice(0, 7);
}

function reportQuery({ month, by }) {
  return { start_time: Date.parse(month) / 1000, end_time: Date.parse(addMonths(month, 1)) / 1000, group_by: by };
}

async function load(choice) {
  const [account, report] = await Promise.all([get("/billing"), get("/usage", reportQuery(choice))]);
  // A charge can fall between the two replies, so this month's total is taken from only one of them.
  if (choice.month === account.month) account.spent_micros = report.total_micros;
  return { account, report, by: choice.by };
}

async function download(choice, { keyTotals } = {}) {
  const response = await request("GET", "/usage/export", { query: { ...reportQuery(choice), key_totals: keyTotals } });
  saveAs(`usage-${choice.month}${keyTotals ? "-totals" : ""}.csv`, await response.blob());
}

function headlines(account) {
  const limit = (cap) => (cap == null ? null : money(cap));
  const figures = {
    "Spent this month": money(account.spent_micros),
    "The account's cap": limit(account.monthly_cap_micros) ?? "None",
    "The operator's cap": limit(account.operator_cap_micros),
    "Your key has spent": limit(account.key_spent_micros),
    "Your key's cap": limit(account.key_cap_micros),
    Subscription: account.subscription && humanize(account.subscription),
  };
  const isKeyAtCap = account.key_cap_micros !== null && account.key_spent_micros >= account.key_cap_micros;
  const willStop = account.suspends_at * 1000 > Date.now();
  return [
    notice("bad", account.blocked),
    isKeyAtCap && notice("bad", "Your key has reached its monthly cap. A full key can raise it under Keys."),
    willStop &&
      notice("warn", `A payment has failed. Unless it is settled, spending stops on ${time(account.suspends_at)}.`),
    facts(figures, "headlines"),
  ];
}

function paymentButton(subscription) {
  if (!subscription || !may("full")) return null;
  const goTo = (path) => async () => location.assign((await send("POST", path)).url);
  return ["active", "past_due"].includes(subscription)
    ? actionButton("Manage payment", goTo("/billing/portal"))
    : actionButton("Set up payment", goTo("/billing/checkout"));
}

function capForm(account) {
  const box = capInput("Dollars", "At the cap, requests are refused and jobs pause. Leave it empty for no cap.");
  box.control.value = capText(account.monthly_cap_micros);
  const save = async (_, edits) => {
    if ("cap" in edits) await send("PATCH", "/billing", { monthly_cap_micros: toMicros(edits.cap) });
    refreshPage();
  };
  return form({ button: "Set the cap", draft: "monthly cap" }, save, h("div.beside", box));
}
