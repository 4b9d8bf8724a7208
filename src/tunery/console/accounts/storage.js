// The Storage page: what a tenant stores against its quota, and its largest objects, which it can delete.

import { get, route, send, withQuery } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, size, time } from "../lib/format.js";
import { actionButton, field, runAndShowError, select } from "../components/forms.js";
import { code, facts, heading, note, panel, table } from "../components/widgets.js";

const LISTED = 50;
// For each kind: its title, what it covers, and the path at which one of its objects is deleted.
const KINDS = {
  files: ["Files", "Datasets", (id) => route`/files/${id}`],
  models: ["Models", "Adapters and checkpoints", (id) => route`/adapters/${id}`],
  deployments: ["Deployments", "Merged weights", (id) => route`/deployments/${id}`],
  jobs: ["Jobs", "Events, rollouts, marks and optimiser state", (id) => route`/fine_tuning/jobs/${id}`],
  evaluations: ["Evaluations", "Answers and scores", (id) => route`/evaluations/${id}`],
  graders: ["Saved graders", "Every version", (id) => route`/graders/${id}`],
  bundles: ["Bundles", "Graders' folders, with their packages", (id) => route`/graders/bundles/${id}`],
  traffic: ["Traffic", "Stored completions and feedback"],
};

export async function storage() {
  const summary = h("div");
  const kinds = h("div");
  const largest = h("div");
  const listed = Object.entries(KINDS).filter(([, [, , path]]) => path);
  const chosen = select(
    listed.map(([kind, [title]]) => [kind, title]),
    { onchange: (event) => runAndShowError(event.target, load) },
  );
  const deleteButton = (label, question, method, path, body) =>
    actionButton(label, () => send(method, path, body).then(load), { question });

  function actions(kind, { id, name }) {
    const path = KINDS[kind][2](id);
    if (kind !== "jobs") return deleteButton("Delete", `Delete ${name ?? id} for good?`, "DELETE", path);
    const withModels = withQuery(path, { models: true });
    return h(
      "div.buttons",
      deleteButton("Delete", `Delete ${id} for good? Its models stay.`, "DELETE", path),
      deleteButton("Delete with models", `Delete ${id}, its model and its checkpoints for good?`, "DELETE", withModels),
    );
  }

  async function load() {
    const kind = chosen.value;
    const [status, page] = await Promise.all([get("/storage"), get("/storage/largest", { kind, limit: LISTED })]);
    if (kind !== chosen.value) return;
    const figures = {
      Used: size(status.used_bytes),
      Uploading: status.uploading_bytes ? size(status.uploading_bytes) : null,
      Quota: size(status.quota_bytes),
      Objects: `${count(status.objects)} of ${count(status.max_objects)}`,
    };
    const deleteTraffic = ["Delete traffic", "Delete all stored traffic for good?", "POST", "/traffic/deletions", {}];
    const kindColumns = {
      Kind: (line) => [h("b", KINDS[line.kind][0]), note(KINDS[line.kind][1])],
      Size: (line) => size(line.bytes),
      Objects: (line) => count(line.objects),
    };
    const itemColumns = {
      Object: ({ id, name }) => [code(id), name && name !== id && note(name)],
      Size: (item) => size(item.bytes),
      Created: (item) => time(item.created_at),
      Actions: (item) => actions(kind, item),
    };
    fill(summary, status.blocked && h("p.notice.bad", status.blocked), facts(figures, "headlines"));
    const hasTraffic = status.kinds.some((line) => line.kind === "traffic" && line.bytes);
    fill(kinds, table(kindColumns, status.kinds), hasTraffic && h("div.buttons", deleteButton(...deleteTraffic)));
    fill(
      largest,
      table(itemColumns, page.data, "You store none of these."),
      page.has_more && note(`These are the ${LISTED} largest.`),
    );
  }

  await load();
  return [
    heading("Storage"),
    summary,
    panel("By kind", kinds),
    panel("Largest objects", h("div.beside", field("Kind", chosen)), largest),
  ];
}
