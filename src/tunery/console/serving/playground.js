// The Playground page: sends one prompt to a base model, its adapter and its deployment, and streams the answers.

import { get, getUpTo, request } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, milliseconds, servingOption } from "../lib/format.js";
import { field, fields, form, input, select } from "../components/forms.js";
import { errorMessage } from "../components/problems.js";
import { facts, heading, note, panel } from "../components/widgets.js";

export async function playground({ query, signal }) {
  const [{ data: models }, { data: deployments }, { data: latest }] = await Promise.all([
    get("/models"),
    getUpTo(1000, "/deployments"),
    get("/adapters", { limit: 1 }),
  ]);
  const ids = models.map((entry) => entry.id);
  const [base, adapter, merged] = ["Base model", "Adapter", "Merged deployment"].map((label) => column(label, models));

  /** Fills the three columns with the named model and its relatives: its base model, adapter and deployment. */
  function selectRelatedModels(name) {
    const source = deployments.find((deployment) => deployment.model === name)?.source_model ?? name;
    const model = models.find((entry) => entry.id === source) ?? models.find((entry) => !entry.cannot_serve);
    base.choose(model?.base_model);
    adapter.choose(model?.id !== model?.base_model && model.id);
    merged.choose(
      source !== name
        ? name
        : deployments.find((deployment) => deployment.source_model === name && deployment.status !== "failed")?.model,
    );
  }
  if (query.has("model") && !ids.includes(query.get("model"))) throw new Error("That model no longer exists.");
  selectRelatedModels(query.get("model") ?? deployments[0]?.model ?? latest[0]?.model);
  adapter.choice.addEventListener("change", () => adapter.choice.value && selectRelatedModels(adapter.choice.value));

  let controller = new AbortController();
  const ask = async ({ system, prompt, tokens, temperature }) => {
    const chosen = [base, adapter, merged].filter((side) => side.choice.value);
    if (!chosen.length) throw new Error("Choose a model below.");
    const messages = [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      { role: "user", content: prompt },
    ];
    const body = { messages, max_completion_tokens: Number(tokens), temperature: Number(temperature) };
    controller = new AbortController();
    const stopSignal = AbortSignal.any([signal, controller.signal]);
    await Promise.all(chosen.map((side) => side.ask(body, stopSignal)));
  };
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && promptForm.requestSubmit();
  const promptForm = form(
    { button: "Send", draft: "playground" },
    ask,
    field("Prompt", h("textarea", { name: "prompt", rows: 3, required: true, dir: "auto", onkeydown })),
    fields(
      field("System message", h("textarea", { name: "system", rows: 1, dir: "auto" })),
      input("Longest answer, in tokens", "tokens", { type: "number", min: 1, value: 128, required: true }),
      input("Temperature", "temperature", { type: "number", min: 0, max: 2, step: "any", value: 0, required: true }),
    ),
  );
  promptForm
    .querySelector(".buttons")
    .append(h("button.plain", { type: "button", onclick: () => controller.abort() }, "Stop"));
  return [
    heading("Playground"),
    panel("", promptForm),
    h("div.columns", base.node, adapter.node, merged.node),
    note("Times are as this browser sees them, with all three asked at once. Tokens are billed."),
  ];
}

function column(label, models) {
  const output = h("div.output", { "aria-live": "polite" }, note("Its answer appears here."));
  const choice = select([["", "None"], ...models.map(servingOption)], { onchange: () => fill(output) });

  async function ask(body, signal) {
    const reasoning = h("div.reasoning");
    const text = h("div.passage", { dir: "auto" });
    const waiting = note("Waiting. A model that is not running has to start first.");
    const started = performance.now();
    let firstTokenAt, lastTokenAt, usage, cutOff;
    fill(output, waiting).ariaBusy = "true";
    try {
      const streamed = { ...body, model: choice.value, stream: true, stream_options: { include_usage: true } };
      for await (const chunk of chunks(await request("POST", "/chat/completions", { body: streamed, signal }))) {
        if (chunk.error) throw new Error(chunk.error.message);
        const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
        usage = chunk.usage ?? usage;
        cutOff ||= finish_reason === "length";
        if (!delta.content && !delta.reasoning) continue;
        lastTokenAt = performance.now();
        if (!firstTokenAt) waiting.replaceWith(reasoning, text);
        firstTokenAt ??= lastTokenAt;
        if (delta.reasoning) reasoning.append(delta.reasoning);
        text.append(delta.content ?? "");
      }
      if (!usage) throw new Error("The answer broke off.");
      const tokens = usage.completion_tokens;
      output.append(
        facts({
          "First token": milliseconds(firstTokenAt && firstTokenAt - started),
          "Between tokens": milliseconds(
            firstTokenAt && tokens > 1 ? (lastTokenAt - firstTokenAt) / (tokens - 1) : null,
          ),
          "Whole answer": milliseconds(performance.now() - started),
          Tokens: count(tokens) + (cutOff ? ", cut off" : ""),
        }),
      );
    } catch (error) {
      output.append(signal.aborted ? note("Stopped.") : errorMessage(error));
    }
    waiting.remove();
    output.ariaBusy = null;
  }

  const choose = (id) => {
    const previous = choice.value;
    choice.value = models.some((model) => model.id === id) ? id : "";
    if (choice.value !== previous) fill(output, note("Its answer appears here."));
  };
  return { choice, choose, ask, node: panel("", field(label, choice), output) };
}

/** Yields the JSON of each server-sent event in a streamed response. */
async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read();
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}
