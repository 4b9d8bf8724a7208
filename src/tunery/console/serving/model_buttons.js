// Buttons for a table's row that names a model: an adapter, a deployment or an alias.

import { get, getUpTo, route, send, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { plural } from "../lib/format.js";
import { refreshPage } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { actionButton, confirmOrStop } from "../components/forms.js";

const NAMED_KEYS = 10;

export function tryLink(model) {
  return may("train") && h("a.button.plain", { href: withQuery("#/playground", { model }) }, "Try");
}

/** Returns a Delete button for the model called `name`. */
export function deleteButton(path, name, question = `Delete ${name} for good?`) {
  const remove = async () => {
    await confirmDeletion(question, [name]);
    await send("DELETE", path);
    await refreshPage();
  };
  return may("full") && actionButton("Delete", remove);
}

/**
 * Asks `question` as `confirmOrStop` does, with a warning if a live key is limited to any of the `models`, which are
 * the names of adapters, deployments or aliases. Only a full key can list the keys.
 */
export async function confirmDeletion(question, models) {
  const { data: keys } = await getUpTo(Infinity, "/keys", { live: true }, 1000);
  const limited = keys.filter((key) => key.models?.some((model) => models.includes(model)));
  confirmOrStop(limited.length ? `${question}\n\n${keyWarning(limited, models)}` : question);
}

/** Returns the names of the models that deleting a job with its models would delete, for `confirmDeletion`. */
export async function modelsOfJob(jobId) {
  const [job, checkpoints] = await Promise.all([
    get(route`/fine_tuning/jobs/${jobId}`),
    getUpTo(Infinity, route`/fine_tuning/jobs/${jobId}/checkpoints`),
  ]);
  return [job.fine_tuned_model, ...checkpoints.data.map((each) => each.fine_tuned_model_checkpoint)].filter(Boolean);
}

function keyWarning(keys, models) {
  const lines = keys.slice(0, NAMED_KEYS).map((key) => {
    const lost = key.models.filter((model) => models.includes(model));
    const effect = lost.length === key.models.length ? "will have no model left to call" : "keeps its other models";
    return `• “${key.name}” (…${key.ends_with}) is limited to ${lost.join(", ")}, and ${effect}.`;
  });
  if (keys.length > NAMED_KEYS) lines.push(`• And ${plural(keys.length - NAMED_KEYS, "other key")}.`);
  return [`Requests from ${plural(keys.length, "live key")} will start to fail:`, ...lines].join("\n");
}
