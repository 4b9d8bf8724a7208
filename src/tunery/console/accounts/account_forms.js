// What the forms for keys, tenants and caps have in common.

import { send, withQuery } from "../lib/api.js";
import { confirmOrStop, dollarInput } from "../components/forms.js";

const MAX_CAP_DOLLARS = 1e9;

/** Returns the field of a monthly cap, which is named "cap". */
export function capInput(label, hint) {
  const attributes = { max: MAX_CAP_DOLLARS, placeholder: "None", "data-param": "monthly_cap_micros" };
  return dollarInput(label, "cap", attributes, hint);
}

/** Returns a cap as its field shows it. */
export function capText(micros) {
  return micros == null ? "" : String(micros / 1e6);
}

/** Sends a request that gives something a name. If the name is in use, it first asks the user this `question`. */
export async function sendName(method, path, body, question) {
  try {
    return await send(method, withQuery(path, { unique_name: true }), body);
  } catch (error) {
    if (error.code !== "name_taken") throw error;
    confirmOrStop(`${error.message} ${question}`);
    return send(method, path, body);
  }
}
