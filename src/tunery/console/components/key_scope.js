// Shows whose key is signed in, and keeps each key to the pages that it can use.

import { h } from "../lib/dom.js";
import { may, session } from "../lib/session.js";
import { heading, note } from "./widgets.js";

// The scope that a page needs, by its path, for the pages that a read key cannot use.
const PAGE_SCOPES = new Map([
  ["keys", "full"],
  ["jobs/new", "train"],
  ["playground", "train"],
]);

export function mayOpen(path) {
  return may(PAGE_SCOPES.get(path) ?? "read");
}

/** Returns what stands in for a page that the user's key cannot use. */
export function outOfScope(path) {
  const needed = PAGE_SCOPES.get(path) === "full" ? "a full key" : "a train key or a full key";
  const reason = `This page needs ${needed}, and you signed in with a ${session.signedIn.scope} key.`;
  return [heading("Your key cannot use this page"), note(reason, " A teammate who has a full key can make you one.")];
}

/** Returns the tenant's name, and the key's name and scope, for the bar. */
export function whoIsSignedIn() {
  const { tenant, key_name: keyName, scope } = session.signedIn;
  if (tenant === null) return h("span", "Operator");
  const names = [tenant, keyName].map((name) => h("span", { title: name }, name));
  return [names, h("span.badge.plain", `${scope} key`)];
}
