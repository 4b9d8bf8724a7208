// A panel that edits one row of a list. It sends only what was edited, and its other fields follow the list.

import { same } from "../lib/comparing.js";
import { fill, h } from "../lib/dom.js";
import { storedDraft } from "../lib/drafts.js";
import { refreshPage } from "../lib/refresh.js";
import { actionButton, fields, form } from "./forms.js";
import { panel } from "./widgets.js";

/**
 * Returns `{node, open(row), follow(rows), close(id)}`. Call `follow` whenever the list is drawn. It closes the
 * panel of a row that has gone.
 *
 * - `name` names the drafts, and `title(row)` heads the panel.
 * - `controls(row)` returns the empty fields, and `values(row)` what they hold, by name.
 * - `save(row, edits)` sends the values of the edited fields.
 */
export function rowEditor({ name, title, controls, values, save }) {
  const node = h("div");
  const draftName = (row) => `${name} of ${row.id}`;
  const texts = (row) => Object.fromEntries(Object.entries(values(row)).map(([key, value]) => [key, `${value ?? ""}`]));
  let current = null; // the row that is being edited, and its form
  let isFirstDrawing = true;

  function show(row) {
    const boxes = fields(controls(row));
    for (const [key, text] of Object.entries(texts(row))) boxes.querySelector(`[name=${key}]`).value = text;
    const submit = async (_, edits) => {
      if (Object.keys(edits).length) await save(editing.row, edits);
      // The panel stays if the user has opened another row, or typed more, while the reply was awaited.
      if (same(edits, editing.form.draft.edits())) close(row.id);
      refreshPage();
    };
    const editing = { row, form: form({ button: "Save", draft: draftName(row) }, submit, boxes) };
    editing.form.querySelector(".buttons").append(actionButton("Close", () => close(row.id)));
    current = editing;
    fill(node, panel(title(row), editing.form));
  }

  function open(row) {
    show(row);
    node.querySelector("input").focus();
  }

  /** Closes the panel, and keeps its draft. With an `id`, it closes only that row's panel. */
  function close(id) {
    if (!current || (id && id !== current.row.id)) return;
    current = null;
    if (node.contains(document.activeElement)) node.closest("main").focus({ preventScroll: true });
    fill(node);
  }

  function follow(rows) {
    const unfinished = isFirstDrawing && rows.find((row) => storedDraft(draftName(row)).read());
    isFirstDrawing = false;
    if (unfinished) show(unfinished);
    const row = rows.find(({ id }) => id === current?.row.id);
    if (!row) return close();
    current.row = row;
    current.form.draft.follow(texts(row));
    node.querySelector("h2").textContent = title(row);
  }

  return { node, open, follow, close };
}
