// What pages are laid out with.

import { getUpTo, keepFresh } from "../lib/api.js";
import { h, redrawing } from "../lib/dom.js";
import { NONE, words } from "../lib/format.js";
import { action } from "./forms.js";

const TONES = {
  good: ["succeeded", "ready", "active", "passed"],
  bad: ["failed", "suspended", "loophole", "disagreement", "non_determinism", "error"],
  warn: ["paused", "warning", "warn", "inconclusive"],
  busy: ["running", "queued", "validating_files", "merging", "starting"],
};

export function heading(title, ...beside) {
  return h("div.heading", h("h1", title), beside);
}

export function panel(title, ...children) {
  return h("section.panel", title && h("h2", title), children);
}

export function badge(status) {
  const tone = Object.keys(TONES).find((each) => TONES[each].includes(status)) ?? "plain";
  return h(`span.badge.${tone}`, words(status));
}

export function note(...text) {
  return h("p.note", text);
}

export function code(text) {
  return text ? h("code", text) : NONE;
}

/** Labelled values. One that is null is left out. */
export function facts(pairs, kind = "facts") {
  const given = (Array.isArray(pairs) ? pairs : Object.entries(pairs)).filter(([, value]) => value != null);
  return (
    given.length > 0 &&
    h(
      `dl.${kind}`,
      given.map(([label, value]) => h("div", h("dt", label), h("dd", value))),
    )
  );
}

/** `columns` maps each heading to a function of the item. On a phone each row becomes a card. */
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

/** A list from the server, drawn by `draw`. Its `refresh` reads it again, as does the time while `signal` lasts. */
export async function listing(signal, path, draw, query = {}) {
  const node = h("div");
  let wanted = 25;
  const more = () => ((wanted += 25), node.refresh());
  const show = redrawing(node, (found) => [draw(found.data), found.more && action("Show more", more)]);
  node.refresh = async () => show(await getUpTo(wanted, path, query));
  await node.refresh();
  if (signal) keepFresh(signal, node.refresh, 3);
  return node;
}

/** For a key that has just been made. */
export function secret(key) {
  const box = h("input", { readonly: true, value: key, "aria-label": "New key", onfocus: () => box.select() });
  return h("div.notice.good", h("p", "Copy this key now. It is not shown again."), box);
}
