// Buttons for a table's row that names a model: an adapter, a deployment or an alias.

import { send, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { actionButton } from "../components/forms.js";

export function tryLink(model) {
  return h("a.button.plain", { href: withQuery("#/playground", { model }) }, "Try");
}

/** Returns a Delete button. `list()` gives the paged list to refresh afterwards. */
export function deleteButton(path, name, list) {
  return actionButton("Delete", () => send("DELETE", path).then(() => list().refresh()), {
    question: `Delete ${name} for good?`,
  });
}
