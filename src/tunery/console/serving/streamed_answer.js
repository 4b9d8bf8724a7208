// Streams one chat completion, and times it.

import { request } from "../lib/api.js";

/**
 * Sends a chat request. Calls `onStart(model)` with the model that is answering, and then `onText(delta)` for each
 * piece of the answer. Returns its figures, with times in milliseconds. Throws if the answer is not whole.
 */
export async function streamAnswer(body, signal, { onStart, onText }) {
  const streamed = { ...body, stream: true, stream_options: { include_usage: true } };
  const started = performance.now();
  let model, firstTokenAt, lastTokenAt, usage, cutOff;
  for await (const chunk of chunks(await request("POST", "/chat/completions", { body: streamed, signal }))) {
    signal.throwIfAborted();
    if (chunk.error) throw new Error(chunk.error.message);
    if (!model) onStart(chunk.model);
    model = chunk.model;
    const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
    usage = chunk.usage ?? usage;
    cutOff ||= finish_reason === "length";
    if (!delta.content && !delta.reasoning) continue;
    lastTokenAt = performance.now();
    firstTokenAt ??= lastTokenAt;
    onText(delta);
  }
  if (!usage) throw new Error("The answer broke off.");
  const tokens = usage.completion_tokens;
  return {
    firstToken: firstTokenAt && firstTokenAt - started,
    betweenTokens: firstTokenAt && tokens > 1 ? (lastTokenAt - firstTokenAt) / (tokens - 1) : null,
    whole: performance.now() - started,
    tokens,
    cutOff,
  };
}

/** Yields the JSON of each server-sent event in a streamed response. */
async function* chunks(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { done, value } = await reader.read().catch(() => ({ done: true })); // a broken stream has no usage
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: {")).map((line) => JSON.parse(line.slice("data: ".length)));
  }
}
