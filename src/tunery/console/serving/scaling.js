// The form that sets the range of replicas for a pool or a deployment.

import { send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { actionButton, fields, form, input } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { panel } from "../components/widgets.js";

/** Returns `{nodes, read}`: the two fields of a range, and a function that gives the range as the API takes it. */
export function replicaFields({ min_replicas, max_replicas }) {
  const rules = { type: "number", required: true };
  const least = input("Fewest replicas", "min_replicas", { ...rules, min: 0, value: min_replicas });
  const most = input("Most replicas", "max_replicas", { ...rules, min: 1, value: max_replicas });
  const read = () => {
    const range = { min_replicas: least.control.valueAsNumber, max_replicas: most.control.valueAsNumber };
    if (range.min_replicas <= range.max_replicas) return range;
    throw new FieldError(most.control, "must be at least “Fewest replicas”.");
  };
  return { nodes: [least, most], read };
}

/**
 * Returns `{node, button}`. `button(path, name, range)` makes a Scale button for a table's row, which opens the form
 * inside `node`. The form sends the bounds that were edited to `path`, and then calls `onSaved`.
 */
export function scalingForm(onSaved) {
  const node = h("div");
  const open = (path, name, range) => {
    const replicas = replicaFields(range);
    const save = async (_, edits) => {
      const edited = Object.entries(replicas.read()).filter(([bound]) => bound in edits);
      if (edited.length) await send("PATCH", path, Object.fromEntries(edited));
      await onSaved();
      box.remove();
    };
    const box = panel(
      `Scale ${name}`,
      form({ button: "Save", draft: `scale of ${path}` }, save, fields(replicas.nodes)),
    );
    box.querySelector(".buttons").append(actionButton("Close", () => box.remove()));
    fill(node, box).querySelector("input").focus();
  };
  return { node, button: (...args) => actionButton("Scale", () => open(...args)) };
}
