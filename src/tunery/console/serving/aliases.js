// The Aliases page: points an alias at a model, with an optional canary, shows its history and rolls it back.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { servingOption, time } from "../lib/format.js";
import { actionButton, field, fields, form, input, select } from "../components/forms.js";
import { deleteButton } from "./model_buttons.js";
import { code, heading, pagedList, panel, table } from "../components/widgets.js";

const VERSION_COLUMNS = {
  Version: (alias) => String(alias.version),
  Model: (alias) => code(alias.model),
  Canary: ({ canary }) => canary && [`${Number((canary.weight * 100).toPrecision(6))}% to `, code(canary.model)],
  Changed: (alias) => time(alias.created_at),
};

export async function aliases() {
  const historyBox = h("div");
  const showHistory = async ({ name }) =>
    fill(
      historyBox,
      panel(
        `History of ${name}`,
        await pagedList(null, route`/aliases/${name}/history`, (items) => table(VERSION_COLUMNS, items)),
      ),
    );
  const changed = () => {
    fill(historyBox);
    return list.refresh();
  };
  const rollBack = ({ name, rollback_to: version }) =>
    actionButton("Roll back", () => send("POST", route`/aliases/${name}/rollback`).then(changed), {
      question: `Send the traffic of ${name} to its version ${version}?`,
    });
  const columns = {
    Alias: (alias) => h("b", alias.name),
    ...VERSION_COLUMNS,
    Actions: (alias) =>
      h(
        "div.buttons",
        actionButton("History", () => showHistory(alias)),
        alias.rollback_to != null && rollBack(alias),
        deleteButton(route`/aliases/${alias.name}`, alias.name, () => list),
      ),
  };
  const empty =
    "No aliases yet. An alias is a stable name for your product to call, while the model behind it changes.";
  const [list, models] = await Promise.all([
    pagedList(null, "/aliases", (items) => table(columns, items, empty)),
    get("/models"),
  ]);
  const options = models.data.map(servingOption);
  const point = async ({ name, model, canary, share }) => {
    await send("PUT", route`/aliases/${name.trim()}`, {
      model,
      canary: canary ? { model: canary, weight: share / 100 } : null,
    });
    await changed();
  };
  const formFields = fields(
    input(
      "Alias",
      "name",
      { required: true, pattern: "\\s*[A-Za-z0-9][\\w.\\-]*\\s*" },
      "Letters, digits, “.”, “-” and “_”",
    ),
    field("Model", select([["", "Choose one"], ...options], { name: "model", required: true })),
    field("Canary", select([["", "None"], ...options], { name: "canary" })),
    input("Canary's share, in percent", "share", {
      type: "number",
      min: 0.1,
      max: 99.9,
      step: "any",
      value: 10,
      required: true,
    }),
  );
  return [
    heading("Aliases"),
    panel("", list),
    historyBox,
    panel("Create or move an alias", form({ button: "Point the alias", draft: "alias" }, point, formFields)),
  ];
}
