// Streams one prompt from a base model, its adapter and the merged deployment, side by side.

import { get, getUpTo, request } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { count, milliseconds, modelOption } from "../lib/format.js";
import { field, fields, form, input, problem, select } from "../components/forms.js";
import { facts, heading, note, panel } from "../components/widgets.js";

export async function playground({ query, signal }) {
  const [{ data: models }, { data: deployments }, { data: latest }] = await Promise.all([
    get("/models"),
    getUpTo(1000, "/deployments"),
    get("/adapters", { limit: 1 }),
  ]);
  const ids = models.map((each) => each.id);
  const [base, adapter, merged] = ["Base model", "Adapter", "Merged deployment"].map((label) => column(label, ids));

  function matchTo(name) {
    const source = deployments.find((each) => each.model === name)?.source_model ?? name;
    const model = models.find((each) => each.id === source) ?? models[0];
    base.choose(model?.base_model);
    adapter.choose(model?.id !== model?.base_model && model.id);
    merged.choose(
      source !== name
        ? name
        : deployments.find((each) => each.source_model === name && each.status !== "failed")?.model,
    );
  }
  if (query.has("model") && !ids.includes(query.get("model"))) throw new Error("That model no longer exists.");
  matchTo(query.get("model") ?? deployments[0]?.model ?? latest[0]?.model);
  adapter.choice.addEventListener("change", () => adapter.choice.value && matchTo(adapter.choice.value));

  let asking = new AbortController();
  const ask = async ({ system, prompt, tokens, temperature }) => {
    const chosen = [base, adapter, merged].filter((each) => each.choice.value);
    if (!chosen.length) throw new Error("Choose a model below.");
    const messages = [
      ...(system.trim() ? [{ role: "system", content: system }] : []),
      { role: "user", content: prompt },
    ];
    const body = { messages, max_completion_tokens: Number(tokens), temperature: Number(temperature) };
    const until = AbortSignal.any([signal, (asking = new AbortController()).signal]);
    await Promise.all(chosen.map((each) => each.ask(body, until)));
  };
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && asker.requestSubmit();
  const asker = form(
    "Send",
    ask,
    field("Prompt", h("textarea", { name: "prompt", rows: 3, required: true, dir: "auto", onkeydown })),
    fields(
      field("System message", h("textarea", { name: "system", rows: 1, dir: "auto" })),
      input("Longest answer, in tokens", "tokens", { type: "number", min: 1, value: 128, required: true }),
      input("Temperature", "temperature", { type: "number", min: 0, max: 2, step: "any", value: 0, required: true }),
    ),
  );
  asker.querySelector(".buttons").append(h("button.plain", { type: "button", onclick: () => asking.abort() }, "Stop"));
  return [
    heading("Playground"),
    panel("", asker),
    h("div.columns", base.node, adapter.node, merged.node),
    note("Times are as this browser sees them, with all three asked at once. Tokens are billed."),
  ];
}

function column(label, ids) {
  const output = h("div.output", { "aria-live": "polite" }, note("Its answer appears here."));
  const choice = select([["", "None"], ...ids.map(modelOption)], { onchange: () => fill(output) });

  async function ask(body, signal) {
    const [reasoning, text, waiting] = [
      h("div.reasoning"),
      h("div.passage", { dir: "auto" }),
      note("Waiting. A model that is cold has to start first."),
    ];
    const started = performance.now();
    let first, last, usage, cut;
    fill(output, waiting).ariaBusy = "true";
    try {
      const streamed = { ...body, model: choice.value, stream: true, stream_options: { include_usage: true } };
      for await (const chunk of chunks(await request("POST", "/chat/completions", { body: streamed, signal }))) {
        if (chunk.error) throw new Error(chunk.error.message);
        const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
        [usage, cut] = [chunk.usage ?? usage, cut || finish_reason === "length"];
        if (!delta.content && !delta.reasoning) continue;
        last = performance.now();
        if (!first) waiting.replaceWith(reasoning, text);
        first ??= last;
        if (delta.reasoning) reasoning.append(delta.reasoning);
        text.append(delta.content ?? "");
      }
      if (!usage) throw new Error("The answer broke off.");
      const tokens = usage.completion_tokens;
      output.append(
        facts({
          "First token": milliseconds(first && first - started),
          "Between tokens": milliseconds(first && tokens > 1 ? (last - first) / (tokens - 1) : null),
          "Whole answer": milliseconds(performance.now() - started),
          Tokens: count(tokens) + (cut ? ", cut off" : ""),
        }),
      );
    } catch (error) {
      output.append(signal.aborted ? note("Stopped.") : problem(error));
    }
    waiting.remove();
    output.ariaBusy = null;
  }

  const choose = (id) => {
    if (choice.value !== (choice.value = ids.includes(id) ? id : "")) fill(output, note("Its answer appears here."));
  };
  return { choice, choose, ask, node: panel("", field(label, choice), output) };
}

async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done;) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}
