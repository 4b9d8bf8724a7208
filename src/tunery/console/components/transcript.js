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
  return messages.map((message) => {
    const calls = callsOf(message);
    return h(
      "div.turn",
      h("span.role", asText(message.role)),
      message.reasoning && textBlock(message.reasoning, "reasoning"),
      (message.content || !calls.length) && textBlock(contentText(message.content)),
      calls.map(toolCall),
    );
  });
}

/** Shows a call in OpenAI's form, or in any other that a dataset's row may have it in. */
export function toolCall(call) {
  const { name, arguments: args, parameters, args: shortArgs, input } = call.function ?? call;
  const given = args ?? parameters ?? shortArgs ?? input ?? "";
  const text = name ? `${asText(name)}(${asText(given)})` : asText(call);
  return h("code.call", { tabindex: text.length > 300 && 0 }, text);
}

/** Shows a rollout's or an evaluation's answer: all its turns if it has any, or else its reasoning, text and calls. */
export function answer({ answer: text, reasoning, tool_calls: calls = [], turns: episodeTurns }) {
  if (episodeTurns?.length) return turns(episodeTurns);
  return [
    reasoning && textBlock(reasoning, "reasoning"),
    (text || !calls.length) && textBlock(text),
    calls.map(toolCall),
  ];
}

/**
 * Shows a dataset's row: its conversation, and the other fields that a grader can read.
 * With `lastOnly`, the messages before the user's last are folded away.
 */
export function datasetRow({ messages, tools, ...others }, lastOnly = false) {
  const lastOfUser = messages.findLastIndex((message) => message.role === "user");
  const earlier = lastOnly ? messages.slice(0, Math.max(lastOfUser, 0)) : [];
  const rest = Object.entries(others).filter(([, value]) => value != null && value !== messages.at(-1).content);
  return [
    tools?.length > 0 && h("details", h("summary", "Tools"), textBlock(tools, "value")),
    earlier.length > 0 && h("details", h("summary", "Earlier messages"), turns(earlier)),
    turns(messages.slice(earlier.length)),
    facts(
      rest.map(([name, value]) => [name, textBlock(value, "value")]),
      "inline",
    ),
  ];
}

function callsOf(message) {
  return [message.tool_calls ?? message.function_call].flat().filter(Boolean);
}

/** A list is either parts of text, or a tool's result that is shown as JSON. */
function contentText(content) {
  const isParts = Array.isArray(content) && content[0]?.type === "text";
  return isParts ? content.map((part) => part.text).join("\n") : (content ?? "");
}
