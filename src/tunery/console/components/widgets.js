// The building blocks of pages: headings, panels, badges, tables and lists.

import { getUpTo } from "../lib/api.js";
import { latestOnly, poll } from "../lib/refresh.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { NONE, humanize } from "../lib/format.js";
import { plainWords } from "../lib/wording.js";
import { actionButton } from "./forms.js";

const TONES = {
  good: ["succeeded", "ready", "active", "passed", "archived"],
  bad: ["unpaid", "failed", "failing", "suspended", "loophole", "disagreement", "non_determinism", "error"],
  warn: ["at_cap", "account_at_cap", "paused", "stopped", "warning", "warn", "inconclusive"],
  busy: ["running", "queued", "validating_files", "merging", "starting", "archiving"],
};

export function heading(title, ...beside) {
  return h("div.heading", h("h1", title), beside);
}

export function panel(title, ...children) {
  return h("section.panel", title && h("h2", title), children);
}

export function badge(status) {
  const tone = Object.keys(TONES).find((name) => TONES[name].includes(status)) ?? "plain";
  return h(`span.badge.${tone}`, humanize(status));
}

export function note(...text) {
  return h("p.note", text);
}

/** Shows a message from the server that describes a lasting state. `tone` is "good", "warn" or "bad". */
export function notice(tone, message) {
  return message && h(`p.notice.${tone}`, plainWords(message));
}

export function code(text) {
  return text ? h("code", text) : NONE;
}

/** Shows labelled values, leaving out any that is null. `pairs` is an object or its entries. `kind` is a CSS class. */
export function facts(pairs, kind = "facts") {
  const present = (Array.isArray(pairs) ? pairs : Object.entries(pairs)).filter(([, value]) => value != null);
  return (
    present.length > 0 &&
    h(
      `dl.${kind}`,
      present.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
    )
  );
}

/** Shows a table. `columns` maps each heading to a function of the item. On a phone each row becomes a card. */
export function table(columns, items, empty) {
  if (!items.length) return h("p.empty", empty);
  const pairs = Object.entries(columns);
  const cells = (item) => pairs.map(([label, cell]) => h("td", { "data-label": label }, h("div", cell(item) ?? NONE)));
  return h(
    "table",
    h(
      "thead",
      h(
        "tr",
        pairs.map(([label]) => h("th", { scope: "col" }, label)),
      ),
    ),
    h(
      "tbody",
      items.map((item) => h("tr", cells(item))),
    ),
  );
}

/** Fetches a list and shows it with `draw`. The element's `refresh()` fetches it again. With a `signal`, it polls. */
export async function pagedList(signal, path, draw, query = {}) {
  const node = h("div");
  let limit = 25;
  const more = () => {
    limit += 25;
    return node.refresh();
  };
  const show = redrawOnChange(node, (page) => [draw(page.data), page.more && actionButton("Show more", more)]);
  node.refresh = latestOnly(() => getUpTo(limit, path, query), show);
  await node.refresh();
  if (signal) poll(signal, node.refresh, 3);
  return node;
}
