// The training pools on the operator's Pools page. Each is the replicas that train adapters on one base model.

import { route } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, duration } from "../lib/format.js";
import { plainWords } from "../lib/wording.js";
import { actionButton } from "../components/forms.js";
import { badge, code, note, notice, pagedList, panel, table } from "../components/widgets.js";
import { scaleEditor } from "../serving/scaling.js";

const FULL_BITS = 16;

/** Returns the `panel` that lists the pools, and the `editor` that scales one. `onEdit` is called before that opens. */
export async function trainingPools(signal, onEdit) {
  const editor = scaleEditor(
    (pool) => `the training pool of ${pool.base_model}${inBits(pool)}`,
    (pool) => route`/admin/training_pools/${pool.id}`,
  );
  const edit = (pool) => {
    onEdit();
    editor.open(pool);
  };
  const columns = {
    Pool: (pool) => [code(pool.base_model), inBits(pool)],
    "Replicas and their jobs": (pool) => [
      pool.replicas.length ? pool.replicas.map(replicaSummary) : "None",
      notice("bad", pool.error),
    ],
    "Shared replicas": (pool) => `${pool.min_replicas} to ${pool.max_replicas}`,
    "Jobs waiting": (pool) => count(pool.waiting_jobs),
    Actions: (pool) => actionButton("Scale", () => edit(pool)),
  };
  const list = await pagedList(signal, "/admin/training_pools", (items) => {
    editor.follow(items);
    return table(columns, items, "No training pools yet. A model's first job starts one.");
  });
  return { panel: panel("Training", list), editor };
}

function inBits(pool) {
  return pool.base_bits < FULL_BITS ? `, in ${pool.base_bits} bits` : "";
}

function replicaSummary(replica) {
  const seconds = Math.round(replica.ready_seconds);
  const busy = Math.min(100, Math.round((100 * replica.busy_seconds) / replica.ready_seconds));
  return h(
    "div",
    badge(replica.status),
    replica.shared ? " shared" : " for one job",
    replica.gpus > 1 && ` on ${replica.gpus} GPUs`,
    seconds > 0 && `, busy for ${busy}% of ${duration(seconds)}`,
    replica.waiting_for && note(`waiting for ${plainWords(replica.waiting_for)}`),
    replica.layout && note(replica.layout),
    replica.jobs.map((id) => note(code(id))),
  );
}
