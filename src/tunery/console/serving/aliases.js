// The Aliases page: points an alias at a model, with an optional canary, shows its history and rolls it back.

import { get, route } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { servingOption, time } from "../lib/format.js";
import { latestOnly, poll, refreshPage } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { actorName } from "../components/actors.js";
import { announceChange } from "../components/form_drafts.js";
import { actionButton, field, fields, form, input } from "../components/forms.js";
import { FieldError } from "../components/problems.js";
import { code, heading, pagedList, panel, table } from "../components/widgets.js";
import { aliasRollback, deleteAlias, findAlias, percent, pointAlias } from "./alias_changes.js";
import { isAlias, modelMenu } from "./model_menus.js";

const KEEP = "(keep)"; // the value of the Canary menu's first option, which no model's name can be
const VERSION_COLUMNS = {
  Version: (alias) => String(alias.version),
  Model: (alias) => code(alias.model),
  Canary: ({ canary }) => canary && [`${percent(canary.weight)} to `, code(canary.model)],
  Changed: (alias) => time(alias.created_at),
  "Changed by": (alias) => actorName(alias.changed_by),
};

export async function aliases({ signal }) {
  const history = historyPanel(signal);
  const editor = may("full") && (await aliasForm(signal));
  const rollBack = aliasRollback();
  const changeButtons = (alias) => [
    actionButton("Move", () => editor.choose(alias.name)),
    alias.rollback_to != null && actionButton("Roll back", () => rollBack(alias).then(refreshPage)),
    actionButton("Delete", () => deleteAlias(alias).then(refreshPage)),
  ];
  const columns = {
    Alias: (alias) => h("b", alias.name),
    ...VERSION_COLUMNS,
    Actions: (alias) =>
      h(
        "div.buttons",
        actionButton("History", () => history.show(alias.name)),
        editor && changeButtons(alias),
      ),
  };
  const empty =
    "No aliases yet. An alias is a stable name for your product to call, while the model behind it changes.";
  const list = await pagedList(signal, "/aliases", (items) => table(columns, items, empty));
  return [heading("Aliases"), panel("", list), history.node, editor && panel("Create or move an alias", editor.node)];
}

/** Returns `{node, show}`. `show(name)` puts an alias's versions in `node`, where they stay until it is deleted. */
function historyPanel(signal) {
  const node = h("div");
  let shown;
  const load = async (name) => ({
    name,
    list: await pagedList(null, route`/aliases/${name}/history`, (items) => table(VERSION_COLUMNS, items)),
  });
  const show = latestOnly(load, ({ name, list }) => {
    shown = list;
    fill(node, panel(`History of ${name}`, list)).scrollIntoView({ block: "nearest" });
  });
  const refresh = async () => {
    const list = shown;
    try {
      await list?.refresh();
    } catch (error) {
      if (error.status !== 404) throw error;
      if (list !== shown) return;
      shown = null;
      fill(node);
    }
  };
  poll(signal, refresh, 3);
  return { node, show };
}

/** Returns `{node, choose}`: the form that creates or moves an alias, and a function that puts a name in it. */
async function aliasForm(signal) {
  const nameRules = { required: true, pattern: "\\s*[A-Za-z0-9][\\w.\\-]{0,63}\\s*" };
  const shareRules = { type: "number", min: 0.1, max: 99.9, step: "any", value: 10, required: true, disabled: true };
  const name = input("Alias", "name", nameRules, "Up to 64 letters, digits, “.”, “-” and “_”");
  const share = input("Canary's share, in percent", "share", { ...shareRules, "data-param": "canary.weight" });
  const model = modelMenu({ name: "model", required: true });
  const onchange = () => (share.control.disabled = [KEEP, ""].includes(canary.value));
  const canary = modelMenu({ name: "canary", "data-param": "canary.model", onchange });

  async function loadModels() {
    const { data } = await get("/models");
    const options = data.filter((each) => !isAlias(each)).map(servingOption);
    model.setOptions([["", "Choose one"], ...options]);
    canary.setOptions([[KEEP, "Keep it, if the alias has one"], ["", "None"], ...options]);
  }

  async function point(values) {
    if (values.canary === values.model) throw new FieldError(canary, "choose another model than the alias's own.");
    const current = await findAlias(values.name.trim());
    await pointAlias(values.name.trim(), current, { model: values.model, canary: chosenCanary(values, current) });
    refreshPage(); // not awaited, so that the form is emptied before the user sees the change and types the next
  }

  function choose(chosen) {
    name.control.value = chosen;
    announceChange(name.control);
    model.focus();
  }

  await loadModels();
  poll(signal, loadModels, 10);
  const formFields = fields(name, field("Model", model), field("Canary", canary), share);
  return { node: form({ button: "Point the alias", draft: "alias", reset: true }, point, formFields), choose };
}

function chosenCanary({ model, canary, share }, current) {
  if (canary !== KEEP) return canary ? { model: canary, weight: share / 100 } : null;
  return current?.canary && current.canary.model !== model ? current.canary : null;
}
