// Menus of models, which stay current while a page is open.

import { h } from "../lib/dom.js";
import { select } from "../components/forms.js";

/** Returns whether an entry of the list of models is a base model. */
export function isBaseModel(model) {
  return model.id === model.base_model;
}

/** Returns whether an entry of the list of models is an alias. An adapter's or a deployment's name starts "ft:". */
export function isAlias(model) {
  return !isBaseModel(model) && !model.id.startsWith("ft:");
}

/** Returns a menu with a `setOptions(options)`. A chosen option that has gone stays chosen, and is marked as gone. */
export function modelMenu(attributes) {
  const menu = select([], attributes);
  let shownJson;
  menu.setOptions = (options) => {
    const json = JSON.stringify(options);
    if (json === shownJson) return;
    shownJson = json;
    const chosen = menu.selectedOptions[0]?.value;
    menu.replaceChildren(...select(options).options);
    menu.choose(chosen ?? menu.querySelector("option:enabled")?.value ?? "");
  };
  menu.choose = (value) => {
    const isListed = [...menu.options].some((option) => option.value === value);
    if (value && !isListed) menu.append(h("option", { value }, `${value} (no longer available)`));
    menu.value = value;
  };
  return menu;
}
