// The form that sets the range of replicas for a pool or a deployment.

import { send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { actionButton, fields, form, input } from "../components/forms.js";
import { panel } from "../components/widgets.js";

export function replicaFields({ min_replicas, max_replicas }) {
  return [
    input("Fewest replicas", "least", { type: "number", min: 0, value: min_replicas, required: true }),
    input("Most replicas", "most", { type: "number", min: 1, value: max_replicas, required: true }),
  ];
}

export function replicaRange({ least, most }) {
  return { min_replicas: Number(least), max_replicas: Number(most) };
}

/**
 * Returns `{node, button}`. `button(path, name, range)` makes a Scale button for a table's row, which opens the form
 * inside `node`. The form sends its range to `path`, and then calls `onSaved`.
 */
export function scalingForm(onSaved) {
  const node = h("div");
  const open = (path, name, range) => {
    const save = async (values) => {
      await send("PATCH", path, replicaRange(values));
      fill(node);
      await onSaved();
    };
    fill(
      node,
      panel(`Scale ${name}`, form({ button: "Save", draft: `scale of ${path}` }, save, fields(replicaFields(range)))),
    )
      .querySelector("input")
      .focus();
  };
  return { node, button: (...args) => actionButton("Scale", () => open(...args)) };
}
