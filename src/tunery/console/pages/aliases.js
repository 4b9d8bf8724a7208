// Aliases: pointing, canaries, history and rollback.

import { get, route, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { modelOption, time } from "../lib/format.js";
import { action, field, fields, form, input, select } from "../components/forms.js";
import { code, heading, listing, panel, table } from "../components/widgets.js";
import { deleteButton } from "./models.js";

const VERSION = {
  Version: (each) => String(each.version),
  Model: (each) => code(each.model),
  Canary: ({ canary }) => canary && [`${Number((canary.weight * 100).toPrecision(6))}% to `, code(canary.model)],
  Changed: (each) => time(each.created_at),
};

export async function aliases() {
  const past = h("div");
  const showHistory = async ({ name }) =>
    fill(
      past,
      panel(
        `History of ${name}`,
        await listing(null, route`/aliases/${name}/history`, (found) => table(VERSION, found)),
      ),
    );
  const changed = () => (fill(past), list.refresh());
  const rollBack = ({ name, rollback_to: version }) =>
    action("Roll back", () => send("POST", route`/aliases/${name}/rollback`).then(changed), {
      question: `Send the traffic of ${name} to its version ${version}?`,
    });
  const columns = {
    Alias: (each) => h("b", each.name),
    ...VERSION,
    Actions: (each) =>
      h(
        "div.buttons",
        action("History", () => showHistory(each)),
        each.rollback_to != null && rollBack(each),
        deleteButton(route`/aliases/${each.name}`, each.name, () => list),
      ),
  };
  const empty =
    "No aliases yet. An alias is a stable name for your product to call, while the model behind it changes.";
  const [list, models] = await Promise.all([
    listing(null, "/aliases", (found) => table(columns, found, empty)),
    get("/models"),
  ]);
  const options = models.data.map((each) => modelOption(each.id));
  const point = async ({ name, model, canary, share }) => {
    await send("PUT", route`/aliases/${name.trim()}`, {
      model,
      canary: canary ? { model: canary, weight: share / 100 } : null,
    });
    await changed();
  };
  const setting = fields(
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
    past,
    panel("Create or move an alias", form("Point the alias", point, setting)),
  ];
}
