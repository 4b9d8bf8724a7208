// The Keys page: lists a tenant's API keys with their spending, and creates, caps and revokes them.

import { get, route, send, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { money, time, toMicros } from "../lib/format.js";
import { refreshPage } from "../lib/refresh.js";
import { session } from "../lib/session.js";
import { actionButton, confirmOrStop } from "../components/forms.js";
import { markRevoked } from "../components/one_time_keys.js";
import { rowEditor } from "../components/row_editor.js";
import { badge, code, heading, note, pagedList, panel, table } from "../components/widgets.js";
import { capInput, capText } from "./account_forms.js";
import { newKeyForm } from "./new_key.js";

const PERMISSIONS = {
  full: "Do everything",
  train: "Train and evaluate",
  read: "Only read",
  inference: "Call any model",
};
// The link to the cause of each status that is the whole account's.
const ACCOUNT_LINKS = { account_at_cap: "See the account's cap", unpaid: "See the payment" };
// What revoking a key of each scope does not stop.
const GOES_ON = {
  train: "The jobs and evaluations that it started go on, and are still billed.",
  full: "The jobs, evaluations, deployments and schedules that it started go on, and are still billed.",
};

const isLive = (key) => !["revoked", "expired"].includes(key.status);
const isSignedInWith = (key) => key.id === session.signedIn.key_id;
const fullName = (key) => `${key.name} (…${key.ends_with})`;

export async function keys({ signal }) {
  const capEditor = rowEditor({
    name: "cap",
    title: (key) => `The cap of ${fullName(key)}`,
    controls: () => capInput("New monthly cap in dollars", "Leave it empty for no cap."),
    values: (key) => ({ cap: capText(key.monthly_cap_micros) }),
    save: (key, { cap }) => send("PATCH", route`/keys/${key.id}`, { monthly_cap_micros: toMicros(cap) }),
  });
  const actions = (key) =>
    h(
      "div.buttons",
      isLive(key) && key.scope !== "read" && actionButton("Change cap", () => capEditor.open(key)),
      actionButton("Revoke", () => revoke(key)),
    );
  const columns = {
    Name: (key) => [key.name, isSignedInWith(key) && note("You signed in with it")],
    Key: (key) => code(`…${key.ends_with}`),
    Permissions: (key) =>
      key.models ? ["Call ", key.models.map((model) => [code(model), " "])] : PERMISSIONS[key.scope],
    Status: (key) => [
      badge(key.status),
      ACCOUNT_LINKS[key.status] && note(h("a", { href: "#/usage" }, ACCOUNT_LINKS[key.status])),
    ],
    Expires: (key) => time(key.expires_at),
    "Spent this month": (key) =>
      key.spent_micros ? h("a", { href: "#/usage?by=key" }, money(key.spent_micros)) : money(0),
    "Monthly cap": (key) => money(key.monthly_cap_micros),
    Actions: (key) => (key.revoked_at ? null : actions(key)),
  };
  const draw = (items) => {
    capEditor.follow(items.filter(isLive));
    for (const key of items.filter((each) => each.revoked_at)) markRevoked(key.id);
    return table(columns, items, "No keys.");
  };
  const [list, form] = await Promise.all([pagedList(signal, "/keys", draw), newKeyForm()]);
  return [heading("Keys"), panel("", list), capEditor.node, panel("New key", form)];
}

/** Revokes a key. The server refuses if the key has become the last full one since the user was asked. */
async function revoke(key) {
  const { data: fullKeys, has_more: more } = await get("/keys", { scope: "full", live: true, limit: 100 });
  const others = fullKeys.filter(({ id }) => id !== key.id);
  const isFull = others.length < fullKeys.length;
  const signOut = isSignedInWith(key) ? ", and you will be signed out" : "";
  const question = `Revoke ${fullName(key)}? It stops working at once${signOut}. ${GOES_ON[key.scope] ?? ""}`.trim();
  confirmOrStop(isFull && !more ? question + lockOutWarning(others) : question);
  await send("DELETE", withQuery(route`/keys/${key.id}`, { unless_last: !isFull || others.length > 0 }));
  markRevoked(key.id);
  await refreshPage();
}

/** Returns the warning for revoking a full key, given the other live full keys. It is empty if one of them lasts. */
function lockOutWarning(others) {
  const effect = "nobody can manage keys, caps, billing or aliases until the operator issues a new key.";
  if (!others.length) return `\n\nThis is your last full key. Without it, ${effect}`;
  if (others.some((key) => !key.expires_at)) return "";
  const end = time(Math.max(...others.map((key) => key.expires_at)));
  return `\n\nYour other full keys expire by ${end}. After that, ${effect}`;
}
