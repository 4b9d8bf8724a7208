// The Storage page: what a tenant stores against its quota, and its largest objects, which it can delete.

import { get, route, send, unlessMissing, withQuery } from "../lib/api.js";
import { h, redrawOnChange } from "../lib/dom.js";
import { count, size, time } from "../lib/format.js";
import { latestOnly, poll, refreshPage } from "../lib/refresh.js";
import { may } from "../lib/session.js";
import { actionButton, confirmOrStop, field, select } from "../components/forms.js";
import { clearErrors } from "../components/problems.js";
import { code, facts, heading, note, notice, panel, table } from "../components/widgets.js";
import { deleteFile } from "../files/file_buttons.js";
import { confirmDeletion, modelsOfJob } from "../serving/model_buttons.js";

const LISTED = 50;
// `path` is where the API keeps a kind's objects, and `page` where the console shows one. For a kind that can be
// called, `model` returns the name by which an object is called.
const KINDS = {
  files: { title: "Files", covers: "Datasets", path: "/files", page: "#/files" },
  models: { title: "Models", covers: "Adapters and checkpoints", path: "/adapters", model: (item) => item.name },
  deployments: {
    title: "Deployments",
    covers: "Merged weights",
    path: "/deployments",
    model: async (item) => (await get(route`/deployments/${item.id}`)).model,
  },
  jobs: {
    title: "Jobs",
    covers: "Events, rollouts, marks and optimiser state",
    path: "/fine_tuning/jobs",
    page: "#/jobs",
  },
  evaluations: { title: "Evaluations", covers: "Answers and scores", path: "/evaluations", page: "#/evaluations" },
  graders: { title: "Saved graders", covers: "Every version", path: "/graders", page: "#/graders" },
  bundles: { title: "Bundles", covers: "Graders' folders, with their packages", path: "/graders/bundles" },
  traffic: { title: "Traffic", covers: "Stored completions and feedback" },
};

export async function storage({ query, signal }) {
  const summary = h("div");
  const kinds = h("div");
  const largest = h("div");
  const listed = Object.keys(KINDS).filter((kind) => KINDS[kind].path);
  const chosen = select(
    listed.map((kind) => [kind, KINDS[kind].title]),
    { onchange: choose },
  );
  chosen.selectedIndex = Math.max(0, listed.indexOf(query.get("kind")));
  const showSummary = redrawOnChange(summary, headlines);
  const showKinds = redrawOnChange(kinds, kindsTable);
  const showLargest = redrawOnChange(largest, (loaded) =>
    loaded ? objectsTable(...loaded) : h("p.empty", "Loading…"),
  );

  const refresh = latestOnly(
    (kind = chosen.value) => Promise.all([kind, get("/storage"), get("/storage/largest", { kind, limit: LISTED })]),
    ([kind, status, page]) => {
      showSummary(status);
      showKinds(status.kinds);
      showLargest([kind, page]);
    },
  );

  /** Removes the rows at once, because they belong to the earlier choice. After a failure, polling loads the new ones. */
  function choose() {
    history.replaceState(null, "", withQuery("#/storage", { kind: chosen.value }));
    clearErrors(largest.parentNode);
    showLargest(null);
    refresh().catch(refreshPage);
  }

  await refresh();
  poll(signal, refresh, 5);
  return [
    heading("Storage"),
    summary,
    panel("By kind", kinds),
    panel("Largest objects", h("div.beside", field("Kind", chosen)), largest),
  ];
}

function headlines(status) {
  const figures = {
    Used: size(status.used_bytes),
    Uploading: status.uploading_bytes ? size(status.uploading_bytes) : null,
    Quota: size(status.quota_bytes),
    Objects: `${count(status.objects)} of ${count(status.max_objects)}`,
  };
  return [notice("bad", status.blocked), facts(figures, "headlines")];
}

function kindsTable(lines) {
  const columns = {
    Kind: (line) => [h("b", KINDS[line.kind].title), note(KINDS[line.kind].covers)],
    Size: (line) => size(line.bytes),
    Objects: (line) => count(line.objects),
  };
  const hasTraffic = lines.some((line) => line.kind === "traffic" && line.bytes);
  const deleteTraffic = actionButton("Delete traffic", () => send("POST", "/traffic/deletions", {}).then(refreshPage), {
    question: "Delete all stored traffic for good?",
  });
  return [table(columns, lines), hasTraffic && may("full") && h("div.buttons", deleteTraffic)];
}

function objectsTable(kind, { data, has_more: more }) {
  const { page, model } = KINDS[kind];
  const link = (id) => (page ? h("a", { href: page + route`/${id}` }, code(id)) : code(id));
  const columns = {
    Object: ({ id, name }) => [link(id), name && name !== id && note(name)],
    Size: (item) => size(item.bytes),
    Created: (item) => time(item.created_at),
    ...(may(model ? "full" : "train") && { Actions: (item) => deleteButtons(kind, item) }),
  };
  return [table(columns, data, "You store none of these."), more && note(`These are the ${LISTED} largest.`)];
}

function deleteButtons(kind, item) {
  const button = (label, task) => actionButton(label, () => task(kind, item).then(refreshPage));
  return h(
    "div.buttons",
    button("Delete", deleteObject),
    kind === "jobs" && may("full") && button("Delete with models", deleteWithModels),
  );
}

async function deleteObject(kind, item) {
  if (kind === "files") return deleteFile({ ...item, filename: item.name });
  const model = await KINDS[kind].model?.(item);
  if (model) await confirmDeletion(`Delete ${model} for good?`, [model]);
  else if (kind === "graders") confirmOrStop(`Delete every version of ${item.name} for good?`);
  else confirmOrStop(`Delete ${objectName(item)} for good?${kind === "jobs" ? " Its models stay." : ""}`);
  await send("DELETE", pathOf(kind, item)).catch(unlessMissing);
}

async function deleteWithModels(kind, job) {
  const question = `Delete ${objectName(job)}, its model and its checkpoints for good?`;
  await confirmDeletion(question, await modelsOfJob(job.id));
  await send("DELETE", withQuery(pathOf(kind, job), { models: true }));
}

function pathOf(kind, item) {
  return KINDS[kind].path + route`/${item.id}`;
}

function objectName({ id, name }) {
  return name ? `${name} (${id})` : id;
}
