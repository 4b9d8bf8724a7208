// The fields and the panel that set the range of replicas for a pool or a deployment.

import { send } from "../lib/api.js";
import { input } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { rowEditor } from "../components/row_editor.js";

export function replicaFields() {
  const rules = { type: "number", required: true, value: 1 };
  return [
    input("Fewest replicas", "min_replicas", { ...rules, min: 0 }),
    input("Most replicas", "max_replicas", { ...rules, min: 1 }),
  ];
}

/** Returns the range in the `replicaFields` that are inside `root`, as the API takes it. */
export function readRange(root) {
  const [least, most] = root.querySelectorAll("[name=min_replicas], [name=max_replicas]");
  if (least.valueAsNumber > most.valueAsNumber) throw new FieldError(most, "must be at least “Fewest replicas”.");
  return { min_replicas: least.valueAsNumber, max_replicas: most.valueAsNumber };
}

/** Returns the `rowEditor` that scales a row. `nameOf(row)` heads it, and `pathOf(row)` is where it is saved. */
export function scaleEditor(nameOf, pathOf) {
  const editor = rowEditor({
    name: "scale",
    title: (row) => `Scale ${nameOf(row)}`,
    controls: replicaFields,
    values: ({ min_replicas, max_replicas }) => ({ min_replicas, max_replicas }),
    save(row, edits) {
      const edited = Object.entries(readRange(editor.node)).filter(([bound]) => bound in edits);
      return send("PATCH", pathOf(row), Object.fromEntries(edited));
    },
  });
  return editor;
}
