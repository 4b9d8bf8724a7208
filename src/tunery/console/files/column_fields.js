// The fields that say how a file's columns make the prompt. Their menus offer the file's own columns and sheets.

import { same } from "../lib/comparing.js";
import { fill, h } from "../lib/dom.js";
import { COLUMN_LABELS, SUSPECT_ROWS } from "../lib/wording.js";
import { field, fields, select } from "../components/forms.js";

/** Returns the options that are set in a file's `columns`, always in the same order. */
export function givenColumns(columns) {
  const entries = Object.keys(COLUMN_LABELS).map((option) => [option, columns?.[option]?.trim()]);
  return Object.fromEntries(entries.filter(([, value]) => value));
}

export function sameColumns(first, second) {
  return same(givenColumns(first), givenColumns(second));
}

/**
 * Returns the fields. `onDone` is called when the user chooses from a menu, or presses Enter in a line of text.
 * The element has `read()`, `show(columns)`, and `offer({names, sheets})`, which fills its menus.
 */
export function columnFields(onDone) {
  const onkeydown = (event) => {
    if (event.key !== "Enter") return;
    event.preventDefault(); // Enter would submit the form around the fields
    onDone();
  };
  const menu = (options = []) => select(options, { onchange: onDone });
  const controls = {
    sheet: menu(),
    user: menu(),
    system: menu(),
    assistant: menu(),
    ignore: h("input", { autocomplete: "off", onkeydown }),
    suspect_rows: menu([["", "Refuse the file"], ...Object.entries(SUSPECT_ROWS)]),
    template: h("textarea", { rows: 3, placeholder: "{{context}}\n\n{{question}}" }),
  };
  const hints = { ignore: "Put commas between their names.", template: "Use it in place of a prompt column." };
  const labelled = Object.entries(controls).map(([option, control]) => {
    control.dataset.param = `columns.${option}`;
    return field(COLUMN_LABELS[option], control, hints[option]);
  });
  controls.template.dataset.param += " columns"; // the one rule about several options concerns the template
  let offered = { names: [], sheets: [] };

  const read = () => givenColumns(Object.fromEntries(Object.entries(controls).map(([key, { value }]) => [key, value])));

  function fillMenus(columns) {
    for (const option of ["user", "system", "assistant"]) fillMenu(controls[option], offered.names, columns[option]);
    fillMenu(controls.sheet, offered.sheets, columns.sheet);
    controls.sheet.parentNode.hidden = controls.sheet.length === 1;
  }

  function show(columns) {
    fillMenus(columns);
    for (const option of ["ignore", "suspect_rows", "template"]) controls[option].value = columns[option] ?? "";
  }

  function offer(found) {
    offered = found;
    fillMenus(read());
  }

  show({});
  return Object.assign(fields(labelled), { read, show, offer });
}

/** Fills a menu with names. The chosen name stays even if the file lacks it, and matches in any case, as on the server. */
function fillMenu(menu, names, chosen = "") {
  const others = names.map((name) => (name.trim().toLowerCase() === chosen.toLowerCase() ? chosen : name));
  const options = [...new Set(["", ...others, chosen])].map((name) => new Option(name || "Automatic", name));
  fill(menu, options);
  menu.value = chosen;
}
