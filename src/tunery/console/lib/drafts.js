// Drafts: what a user has typed and not yet sent. They are kept in the browser, apart for each tenant.
//
// A draft is written twice. The copy in sessionStorage is this tab's, which no other tab can overwrite. The copy in
// localStorage outlives the tab.

import { session } from "./session.js";

const STORES = [sessionStorage, localStorage];
const prefix = () => `draft ${session.signedIn.tenant_id ?? "operator"} `;

/** Returns the draft of this name. Its `read()` gives null if there is none, and `write(null)` removes it. */
export function storedDraft(name) {
  const key = prefix() + name;
  return {
    read: () => JSON.parse(sessionStorage.getItem(key) ?? localStorage.getItem(key)),
    write(value) {
      try {
        for (const store of STORES) value == null ? store.removeItem(key) : store.setItem(key, JSON.stringify(value));
        document.querySelector("#unsaved").hidden = true;
      } catch {
        document.querySelector("#unsaved").hidden = false;
      }
    },
  };
}

/** Returns the names of the tenant's drafts. */
export function draftNames() {
  const keys = new Set(STORES.flatMap((store) => Object.keys(store)));
  return [...keys].filter((key) => key.startsWith(prefix())).map((key) => key.slice(prefix().length));
}
