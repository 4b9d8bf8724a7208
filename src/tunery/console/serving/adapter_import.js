// The form that imports a LoRA adapter that was trained elsewhere, from the two files of a PEFT folder.

import { send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { servingOption } from "../lib/format.js";
import { refreshPage } from "../lib/refresh.js";
import { plainWords } from "../lib/wording.js";
import { checkbox, field, fields, form, input } from "../components/forms.js";
import { code, note } from "../components/widgets.js";
import { modelMenu } from "./model_menus.js";

/** Returns `{node, offer}`. `offer(models)` sets the base models to choose from. */
export function adapterImport(bases) {
  const base = modelMenu({ name: "base_model", "data-param": "base_model model", required: true });
  const offer = (models) => base.setOptions([["", "Choose one"], ...models.map(servingOption)]);
  const file = (label, name, hint) => input(label, name, { type: "file", required: true }, hint);
  const config = file("Configuration file", "adapter_config", "adapter_config.json");
  const weights = file("Weights file", "adapter_model", "adapter_model.safetensors");
  const outcome = h("div", { role: "status" });

  async function upload(values) {
    const body = new FormData();
    for (const [name, value] of Object.entries(values)) body.set(name, value);
    fill(outcome, note("Uploading and checking the adapter."));
    const adapter = await send("POST", "/adapters", body).finally(() => fill(outcome));
    for (const { control } of [config, weights]) if (control.files[0] === values[control.name]) control.value = "";
    fill(outcome, importedNotice(adapter));
    await refreshPage();
  }

  offer(bases);
  const node = form(
    { button: "Import", draft: "adapter import" },
    upload,
    note("Choose the two files that PEFT saved, and the base model that the adapter was trained on."),
    fields(field("Base model", base), config, weights),
    checkbox("It was trained to reason before it answers", { name: "thinking", value: "true" }),
  );
  return { node: [node, outcome], offer };
}

function importedNotice({ model, notes }) {
  return h(
    "div.notice.good",
    h("p", "Imported as ", code(model), "."),
    notes.map((text) => h("p", plainWords(text))),
  );
}
