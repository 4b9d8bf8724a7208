// The form that creates an API key.

import { get, mayHaveBeenDone } from "../lib/api.js";
import { servingOption, toMicros } from "../lib/format.js";
import { refreshPage } from "../lib/refresh.js";
import { field, fields, form, input, select } from "../components/forms.js";
import { showOneTimeKey } from "../components/one_time_keys.js";
import { capInput, sendName } from "./account_forms.js";

const SCOPES = {
  inference: { label: "Only call models", hint: "For a customer or an app. It cannot sign in here." },
  read: { label: "Only read", hint: "Sees everything but keys. Changes and spends nothing." },
  train: { label: "Train and evaluate", hint: "Cannot change keys, caps, billing, aliases or deployments." },
  full: { label: "Everything", hint: "Can also make keys, and lift its own cap." },
};
const DAY_SECONDS = 86400;
const MAX_DAYS = 36500;

export async function newKeyForm() {
  const models = await get("/models");
  const model = select([["", "Any"], ...models.data.map(servingOption)], { name: "model", "data-param": "models" });
  const scope = select(
    Object.entries(SCOPES).map(([value, { label }]) => [value, label]),
    { name: "scope", onchange: explainScope },
  );
  const scopeField = field("Permissions", scope, SCOPES.inference.hint);
  const modelField = field("Model", model);
  const capField = capInput("Monthly cap in dollars");
  // A retry after a lost reply must send the same expiry, or the server would take it for a request for another key.
  let firstTriedAt = null;

  function explainScope() {
    scopeField.querySelector("small").textContent = SCOPES[scope.value].hint;
    offer(modelField, scope.value === "inference");
    offer(capField, scope.value !== "read");
  }

  async function create({ name, scope, model, days, cap = "" }) {
    firstTriedAt ??= Math.round(Date.now() / 1000);
    const body = {
      name: name.trim(),
      scope,
      models: model ? [model] : null,
      expires_at: days ? firstTriedAt + days * DAY_SECONDS : null,
      monthly_cap_micros: toMicros(cap),
    };
    const key = await sendName("POST", "/keys", body, "Create another of that name?").catch((error) => {
      if (!mayHaveBeenDone(error)) firstTriedAt = null;
      throw error;
    });
    showOneTimeKey(key.id, `The key “${key.name}”.`, key.api_key);
    firstTriedAt = null;
    refreshPage();
  }

  const days = { type: "number", min: 1, max: MAX_DAYS, placeholder: "Never", "data-param": "expires_at" };
  const boxes = fields(
    input("Name", "name", { required: true, maxlength: 100 }),
    scopeField,
    modelField,
    input("Days until it expires", "days", days),
    capField,
  );
  boxes.addEventListener("input", () => (firstTriedAt = null));
  return form({ button: "Create the key", draft: "new key", reset: true }, create, boxes);
}

/** Shows a field, or hides it and leaves it out of what the form sends. A hidden field keeps what was typed. */
function offer(label, applies) {
  label.hidden = !applies;
  label.control.disabled = !applies;
}
