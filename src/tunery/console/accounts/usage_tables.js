// The tables of a usage report.

import { route } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, humanize, money } from "../lib/format.js";
import { code, note, table } from "../components/widgets.js";

/** The columns that each grouping adds to the report's lines. */
export const GROUPINGS = {
  model: {},
  day: { Day: (line) => line.day },
  job: { Job: (line) => workLink(line.job_id) },
  key: { Key: keyName },
};

/** Shows a report and its total. A report by key begins with each key's total. */
export function usageTables(report, grouping) {
  if (!report.data.length) return h("p.empty", "Nothing was used in this month.");
  const columns = {
    ...GROUPINGS[grouping],
    Model: (line) => code(line.model),
    Meter: (line) => humanize(line.meter),
    Quantity: (line) => (line.meter === "adjustments" ? null : count(line.quantity)),
    Amount: (line) => money(line.amount_micros),
  };
  const total = h("p.total", `Total: ${money(report.total_micros)}`);
  if (grouping !== "key") return [table(columns, report.data), total];
  const totalColumns = {
    Key: keyName,
    Id: (key) => code(key.key_id),
    "Key's total": (key) => h("b", money(key.amount_micros)),
  };
  return [table(totalColumns, report.key_totals), total, h("h2", "What each key used"), table(columns, report.data)];
}

/** Names a line's key. The end of its secret, which the Keys page also shows, tells namesakes apart. */
function keyName(line) {
  if (line.key_name) return [line.key_name, " ", code(`…${line.key_ends_with}`)];
  if (line.key_id === "operator") return "The operator";
  return line.key_id ? code(line.key_id) : ["No key", note("Such as storage and credits")];
}

function workLink(id) {
  const pages = { ftjob: route`#/jobs/${id}`, eval: route`#/evaluations/${id}` };
  const href = pages[id?.split("-")[0]];
  return href ? h("a", { href }, code(id)) : code(id);
}
