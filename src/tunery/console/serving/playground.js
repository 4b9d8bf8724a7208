// The Playground page: sends one prompt to a base model, its adapter and its deployment, and streams the answers.

import { get, getUpTo, withQuery } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { storedDraft } from "../lib/drafts.js";
import { latestOnly, poll } from "../lib/refresh.js";
import { keepDraft } from "../components/form_drafts.js";
import { field, fields, form, input } from "../components/forms.js";
import { heading, note, panel } from "../components/widgets.js";
import { playgroundColumn } from "./playground_column.js";

// Each column's label, by the parameter that keeps its choice in the page's address.
const COLUMNS = { base: "Base model", adapter: "Adapter", merged: "Merged deployment" };

export async function playground({ query, signal }) {
  const [known, { data: latest }] = await Promise.all([loadModels(), get("/adapters", { limit: 1 })]);
  const linked = query.get("model");
  if (linked && !known.models.some(({ id }) => id === linked)) throw new Error("That model no longer exists.");
  const names = Object.keys(COLUMNS);
  const columns = names.map((name) => playgroundColumn(COLUMNS[name], known));
  const chooseAll = (models) => columns.forEach((column, index) => column.choose(models[index]));
  const draft = storedDraft("playground models");
  if (names.some((name) => query.has(name))) chooseAll(names.map((name) => query.get(name)));
  else if (!linked && draft.read()) chooseAll(draft.read());
  else chooseAll(relatedModels(linked ?? known.deployments.find(isUsable)?.model ?? latest[0]?.model, known));

  function onchange({ target }) {
    if (target === columns[1].choice && target.value) {
      const [base, , merged] = relatedModels(target.value, known);
      chooseAll([base, target.value, merged === target.value ? null : merged]);
    }
    const choices = Object.fromEntries(names.map((name, index) => [name, columns[index].choice.value]));
    draft.write(Object.values(choices));
    history.replaceState(null, "", withQuery("#/playground", choices));
  }

  const refresh = latestOnly(loadModels, (current) => {
    Object.assign(known, current);
    for (const column of columns) column.update();
  });
  poll(signal, refresh, 5);

  let controller = new AbortController();
  async function ask(body) {
    controller = new AbortController();
    const stopSignal = AbortSignal.any([signal, controller.signal]);
    await refresh(); // an answer is labelled by the state in which its deployment was asked
    const chosen = columns.filter((column) => column.choice.value);
    if (!chosen.length) throw new Error("Choose a model below.");
    const answers = chosen.map((column) => column.ask(body, stopSignal));
    await Promise.allSettled(answers);
    await Promise.all(answers);
  }

  const columnNodes = columns.map((column) => column.node);
  return [
    heading("Playground"),
    panel(
      "",
      promptForm(ask, () => controller.abort()),
    ),
    h("div.columns", { onchange }, columnNodes),
    note(
      "Times are as this browser sees them, with the models asked at once. ",
      "A first answer may include the time to start its model. Tokens are billed.",
    ),
  ];
}

async function loadModels() {
  const [models, deployments] = await Promise.all([get("/models"), getUpTo(1000, "/deployments")]);
  return { models: models.data, deployments: deployments.data };
}

function isUsable(deployment) {
  return deployment.state !== "failed";
}

/** Returns the base model, the adapter and the deployment that go with the named model. Any may be missing. */
function relatedModels(name, { models, deployments }) {
  const named = deployments.find((deployment) => deployment.model === name);
  const model = models.find(({ id }) => id === (named?.source_model ?? name));
  if (!model) return [models.find((each) => !each.cannot_serve)?.base_model, null, named?.model];
  const made = deployments.filter((deployment) => deployment.source_model === name && isUsable(deployment));
  const deployment = named ?? made.find(({ state }) => state === "ready") ?? made[0];
  const isOffered = models.some(({ id }) => id === model.base_model);
  return [isOffered && model.base_model, model.id !== model.base_model && model.id, deployment?.model];
}

/** Returns the form for the prompt, which calls `ask` with a chat request that has no model yet. */
function promptForm(ask, stop) {
  const submit = ({ system, prompt, max_completion_tokens: tokens, temperature }) => {
    const messages = [{ role: "user", content: prompt }];
    if (system.trim()) messages.unshift({ role: "system", content: system });
    return ask({ messages, max_completion_tokens: Number(tokens), temperature: Number(temperature) });
  };
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && node.requestSubmit();
  const number = { type: "number", required: true };
  const tokenRules = { ...number, min: 1, value: 128, "data-param": "max_completion_tokens max_tokens" };
  const promptRules = { name: "prompt", "data-param": "messages", required: true };
  const node = form(
    { button: "Send" },
    submit,
    field("Prompt", h("textarea", { ...promptRules, rows: 3, dir: "auto", onkeydown })),
    fields(
      field("System message", h("textarea", { name: "system", rows: 1, dir: "auto" })),
      input("Longest answer, in tokens", "max_completion_tokens", tokenRules),
      input("Temperature", "temperature", { ...number, min: 0, max: 2, step: "any", value: 0 }),
    ),
  );
  node.querySelector(".buttons").append(h("button.plain", { type: "button", onclick: stop }, "Stop"));
  node.prepend(keepDraft("playground", node).notice); // the draft outlives Send, since no server keeps the prompt
  return node;
}
