"""What the model of each row of `families.py` writes to call a tool, spelled out with no help from Tunery."""

import json
from dataclasses import asdict
from pathlib import Path

from tests.support.families import ROWS
from tunery.catalog.chat_templates import abilities
from tunery.families.architecture import Architecture
from tunery.families.templates import own_template


def _hermes(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def _qwen_xml(name, arguments):
    texts = {
        key: json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value
        for key, value in arguments.items()
    }
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


# What surrounds the reasoning, by template. Qwen3.5's prompt opens it.
_REASONING = {
    "qwen3": "<think>\n{}\n</think>\n\n",
    "qwen3_5_think": "{}\n</think>\n\n",
    "smollm3": "<think>\n{}\n</think>\n",
    "gemma4_v5": "<|channel>thought\n{}\n<channel|>",
    "gemma4_v10": "<|channel>thought\n{}\n<channel|>",
    "mistral_medium_3_5": "[THINK]{}[/THINK]",
    "gptoss": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
}
THINKING_ROWS = [name for name, row in ROWS.items() if row.template in _REASONING]


def written_call(row_name, name, arguments, reasoning=None):
    """Return a turn that makes one call, from after the prompt up to and with its end token.

    With `reasoning`, it is the turn with thinking on, which only `THINKING_ROWS` have. A supervised row that gives the
    call no id teaches exactly this text.
    """
    template = ROWS[row_name].template
    encoded = json.dumps(arguments, ensure_ascii=False)
    match template:
        case "qwen3_5_think":
            call = f"{_qwen_xml(name, arguments)}<|im_end|>"
        case "llama3_1":
            call = f'{{"name": "{name}", "parameters": {encoded}}}<|eot_id|>'
        case "gemma3":
            call = f"{_hermes(name, arguments)}<end_of_turn>"
        case "gemma4_v5" | "gemma4_v10":
            call = f"<|tool_call>call:{name}{_gemma_value(arguments)}<tool_call|><|tool_response>"
        case "mistral_v0_3":
            call = f'[TOOL_CALLS] [{{"name": "{name}", "arguments": {encoded}, "id": "call00000"}}]</s>'
        case "mistral_medium_3_5":
            call = f"[TOOL_CALLS]{name}[ARGS]{encoded}</s>"
        case "phi4_mini":
            call = f'<|tool_call|>[{{"name": "{name}", "arguments": {encoded}}}]<|/tool_call|><|end|>'
        case "gptoss":
            call = f" to=functions.{name}<|channel|>commentary json<|message|>{encoded}<|call|>"
        case _:
            call = f"{_hermes(name, arguments)}<|im_end|>"
    return (_REASONING[template].format(reasoning) if reasoning else "") + call


def with_abilities(entry):
    """Return an entry of `families.build` with what adding the model would find out about its tools and thinking."""
    folder = Path(entry.source)
    added_tokens = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    special_tokens = {token["content"] for token in added_tokens if token["special"]}
    found = abilities(own_template(folder), special_tokens, Architecture.read(folder).family.chat_formats)
    return entry.model_copy(update=asdict(found))
