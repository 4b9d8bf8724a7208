// Prompts, answers and tool calls.

import { h } from "../lib/dom.js";
import { asText } from "../lib/format.js";
import { facts } from "./widgets.js";

/** A block of a user's or a model's text. A long one scrolls, so the keyboard can reach it. */
export function passage(text, kind = "passage") {
  const shown = asText(text);
  return shown.trim()
    ? h(`div.${kind}`, { dir: "auto", tabindex: shown.length > 300 && 0 }, shown)
    : h("div.note", "(empty)");
}

export function turns(messages) {
  return messages.map((message) =>
    h(
      "div.turn",
      h("span.role", asText(message.role)),
      message.reasoning && passage(message.reasoning, "reasoning"),
      (message.content || !message.tool_calls) && passage(contentText(message.content)),
      Array.isArray(message.tool_calls) && message.tool_calls.map((call) => toolCall(call.function ?? {})),
    ),
  );
}

export function toolCall({ name, arguments: given }) {
  return h("code.call", `${asText(name)}(${asText(given)})`);
}

/** A rollout's or an evaluation's. */
export function answer({ answer: text, reasoning, turns: played }) {
  return played?.length ? turns(played) : [reasoning && passage(reasoning, "reasoning"), passage(text)];
}

/** A dataset's row: its conversation, and the other fields that a grader can read. */
export function row({ messages, ...others }, lastOnly = false) {
  const earlier = lastOnly ? messages.slice(0, -1) : [];
  const rest = Object.entries(others).filter(([, value]) => value != null && value !== messages.at(-1).content);
  return [
    earlier.length > 0 && h("details", h("summary", "Earlier messages"), turns(earlier)),
    turns(messages.slice(earlier.length)),
    facts(
      rest.map(([name, value]) => [name, passage(value, "value")]),
      "inline",
    ),
  ];
}

function contentText(content) {
  return Array.isArray(content) ? content.map((part) => part.text).join("\n") : (content ?? "");
}
