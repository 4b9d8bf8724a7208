// Shows the API keys that have just been made. The server cannot show one again, so each stays above every page until
// the user dismisses it. They are held only in the page, and never in the browser's storage.

import { h } from "../lib/dom.js";
import { actionButton } from "./forms.js";

export const oneTimeKeys = h("div", { role: "status" });
const working = new Map(); // the owner's id for each notice whose key still works

/** Shows a key beside the others. `ownerId` is the id of the key or of its tenant. */
export function showOneTimeKey(ownerId, title, secret) {
  const box = h("input", { readonly: true, value: secret, "aria-label": "New key", onfocus: () => box.select() });
  const dismiss = () => {
    working.delete(notice);
    notice.remove();
    document.querySelector("main").focus();
  };
  const notice = h(
    "div.notice.good.one-time",
    h("p", h("b", title), " ", h("span", "Copy this key now. It is not shown again.")),
    box,
    actionButton("Dismiss", dismiss),
  );
  working.set(notice, ownerId);
  oneTimeKeys.append(notice);
  box.focus();
}

/** Returns whether a key of this owner is on show and still works. Without an owner, any key counts. */
export function hasKeyOnShow(ownerId) {
  return [...working.values()].some((id) => !ownerId || id === ownerId);
}

/** Says of this owner's keys on show that they no longer work. */
export function markRevoked(ownerId) {
  for (const [notice, id] of working) {
    if (id !== ownerId) continue;
    working.delete(notice);
    notice.classList.replace("good", "warn");
    notice.querySelector("span").textContent = "This key has been revoked, and no longer works.";
  }
}

export function forgetOneTimeKeys() {
  working.clear();
  oneTimeKeys.replaceChildren();
}

addEventListener("beforeunload", (event) => hasKeyOnShow() && event.preventDefault());
