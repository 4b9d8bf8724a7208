// Changes to an alias. Each says what it will do, and carries the version of the alias that it described.

import { get, mayHaveBeenDone, route, send, unlessMissing, withQuery } from "../lib/api.js";
import { confirmOrStop } from "../components/forms.js";
import { confirmDeletion } from "./model_buttons.js";

export function percent(weight) {
  return `${Number((weight * 100).toPrecision(6))}%`;
}

/** Returns the alias as it is now, or null if there is none of this name. */
export function findAlias(name) {
  return get(route`/aliases/${name}`).catch(unlessMissing);
}

/** Creates the alias if `current` is null, or else asks and moves it. `wanted` is its `{model, canary}` afterwards. */
export async function pointAlias(name, current, wanted) {
  if (current && traffic(current) === traffic(wanted)) throw new Error(`${name} already sends ${traffic(current)}.`);
  if (current) confirmOrStop(`Move ${name}?\n\n${describeChange(current, wanted)}`);
  await send("PUT", route`/aliases/${name}`, { ...wanted, expected_version: current?.version ?? 0 });
}

/**
 * Returns a function that asks and rolls an alias back. If a rollback gets no answer, the next call for that alias
 * repeats it, even though the page may by then show the version that it made.
 */
export function aliasRollback() {
  const unanswered = new Map(); // by the alias's name: the version that was being rolled back
  return async (shown) => {
    const alias = unanswered.get(shown.name) ?? shown;
    const isRepeat = unanswered.delete(shown.name);
    const change = describeChange(alias, alias.rollback_target);
    const question = isRepeat
      ? `The rollback of ${alias.name} to its version ${alias.rollback_to} got no answer. Send it again? ` +
        "If it was done, nothing more changes."
      : `Roll ${alias.name} back to its version ${alias.rollback_to}?`;
    confirmOrStop(`${question}\n\n${change}`);
    try {
      await send("POST", route`/aliases/${alias.name}/rollback`, { expected_version: alias.version });
    } catch (error) {
      if (mayHaveBeenDone(error)) unanswered.set(alias.name, alias);
      throw error;
    }
  };
}

export async function deleteAlias({ name, version }) {
  const effect = "Requests that name it will fail, and its history and any retraining schedule end. Its models stay.";
  await confirmDeletion(`Delete ${name} for good? ${effect}`, [name]);
  await send("DELETE", withQuery(route`/aliases/${name}`, { expected_version: version }));
}

function describeChange(before, after) {
  const lines = [`Before: ${traffic(before)}.`, `After: ${traffic(after)}.`, canaryChange(before.canary, after)];
  return lines.filter(Boolean).join("\n\n");
}

function traffic({ model, canary }) {
  if (!canary) return `every request to ${model}`;
  return `${percent(1 - canary.weight)} to ${model}, and ${percent(canary.weight)} to the canary ${canary.model}`;
}

function canaryChange(before, after) {
  if (!before) return null;
  if (after.canary?.model === before.model)
    return after.canary.weight === before.weight ? "The canary is kept." : "The canary's share changes.";
  if (after.model === before.model) return "The canary becomes the alias's model.";
  return after.canary ? "The canary is replaced." : "The canary is removed.";
}
