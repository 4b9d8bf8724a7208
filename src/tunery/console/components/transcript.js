// Shows prompts, answers and tool calls.

import { h } from "../lib/dom.js";
import { asText } from "../lib/format.js";
import { facts } from "./widgets.js";

/** Shows a user's or a model's text. A long block scrolls, so it is focusable for the keyboard's sake. */
export function textBlock(text, kind = "passage") {
  const content = asText(text);
  return content.trim()
    ? h(`div.${kind}`, { dir: "auto", tabindex: content.length > 300 && 0 }, content)
    : h("div.note", "(empty)");
}

export function turns(messages) {
  return messages.map((message) =>
    h(
      "div.turn",
      h("span.role", asText(message.role)),
      message.reasoning && textBlock(message.reasoning, "reasoning"),
      (message.content || !message.tool_calls) && textBlock(contentText(message.content)),
      Array.isArray(message.tool_calls) && message.tool_calls.map((call) => toolCall(call.function ?? {})),
    ),
  );
}

export function toolCall({ name, arguments: args }) {
  return h("code.call", `${asText(name)}(${asText(args)})`);
}

/** Shows a rollout's or an evaluation's answer: all its turns if it has any, or else its reasoning and text. */
export function answer({ answer: text, reasoning, turns: episodeTurns }) {
  return episodeTurns?.length ? turns(episodeTurns) : [reasoning && textBlock(reasoning, "reasoning"), textBlock(text)];
}

/**
 * Shows a dataset's row: its conversation, and the other fields that a grader can read.
 * With `lastOnly`, every message but the last is folded away.
 */
export function datasetRow({ messages, ...others }, lastOnly = false) {
  const earlier = lastOnly ? messages.slice(0, -1) : [];
  const rest = Object.entries(others).filter(([, value]) => value != null && value !== messages.at(-1).content);
  return [
    earlier.length > 0 && h("details", h("summary", "Earlier messages"), turns(earlier)),
    turns(messages.slice(earlier.length)),
    facts(
      rest.map(([name, value]) => [name, textBlock(value, "value")]),
      "inline",
    ),
  ];
}

function contentText(content) {
  return Array.isArray(content) ? content.map((part) => part.text).join("\n") : (content ?? "");
}
