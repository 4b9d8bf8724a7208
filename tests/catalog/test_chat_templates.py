"""Real models' templates come from the installed TRL."""

import itertools
from pathlib import Path

import pytest
import trl
from jinja2 import TemplateError

from tests.support import tiny
from tunery.catalog.chat_templates import Abilities, abilities, render
from tunery.engine.text import Tokenizer
from tunery.schemas.base import InvalidInputError
from tunery.schemas.messages import ChatMessage

REAL = Path(trl.__file__).with_name("chat_templates")
# Between them, these use tools, thinking, `{% generation %}`, strftime_now, tojson and special tokens.
QUICK = {"qwen3", "qwen3_training", "llama3_2", "gemma3"}

TEXT = "Café <b> & 東京"  # what JSON and HTML would escape
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": TEXT}
ANSWER = {"role": "assistant", "content": "<think>\nWhy?\n</think>\n\nBecause."}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": TEXT}}, "required": ["city"]}
TOOL = {"type": "function", "function": {"name": "weather", "description": TEXT, "parameters": PARAMETERS}}
CALL = {"id": "call12345", "type": "function", "function": {"name": "weather", "arguments": f'{{"city": "{TEXT}"}}'}}
RESULT = {"role": "tool", "content": TEXT, "tool_call_id": CALL["id"]}
CONVERSATIONS = [
    ([QUESTION], None),
    ([SYSTEM, QUESTION, ANSWER, QUESTION], None),
    ([QUESTION, ANSWER], None),
    ([QUESTION, {"role": "assistant", "tool_calls": [CALL]}, RESULT], [TOOL]),
]


@pytest.mark.parametrize(
    ("name", "tool_parser", "thinking"),
    [
        ("qwen3", "hermes", "optional"),
        ("qwen3_training", "hermes", "optional"),
        ("qwen2_5", "hermes", "never"),
        ("smollm2", None, "never"),
        ("gemma3", None, "never"),
        ("deepseek_r1_distill", None, "always"),
    ],
)
def test_what_real_templates_can_do(name, tool_parser, thinking):
    assert abilities((REAL / f"{name}.jinja").read_text()) == Abilities(tool_parser, thinking, thinking == "always")


def test_tags_that_are_special_tokens_cannot_be_read():
    assert abilities(tiny.TOOL_TEMPLATE, {"<tool_call>"}) == Abilities(None, "optional", opens_thinking=True)
    with pytest.raises(InvalidInputError, match="special tokens"):
        abilities(tiny.TOOL_TEMPLATE, {"</think>"})


@pytest.mark.parametrize("left_out", ["{{ tool | tojson }}", "<tool_call>", ", 'arguments': call.function.arguments"])
def test_a_template_that_drops_any_part_of_tools_has_none(left_out):
    assert abilities(tiny.TOOL_TEMPLATE).tool_parser == "hermes"
    assert abilities(tiny.TOOL_TEMPLATE.replace(left_out, "")).tool_parser is None


@pytest.mark.parametrize(
    ("template", "message"),
    [("a\n{% for %}", "line 2"), ("hello", "leaves out the user's message"), ("{{ ''.__class__.__mro__ }}", "unsafe")],
)
def test_a_broken_template_is_refused(template, message):
    with pytest.raises(InvalidInputError, match=message):
        abilities(template)


@pytest.fixture(scope="module")
def tokenizer(tiny_entry):
    tokenizer = Tokenizer(Path(tiny_entry.source))
    tokenizer.hf_tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return tokenizer


@pytest.mark.parametrize(
    "path",
    [
        pytest.param(path, id=path.stem, marks=[] if path.stem in QUICK else pytest.mark.services)
        for path in sorted(REAL.glob("*.jinja"))
    ],
)
def test_the_control_plane_renders_the_same_text_as_transformers(tokenizer, path):
    template = path.read_text("utf-8")
    tokenizer.hf_tokenizer.chat_template = template
    for (turns, tools), thinking in itertools.product(CONVERSATIONS, [True, False]):
        messages = [ChatMessage.model_validate(turn) for turn in turns]
        plain_messages = [message.for_template() for message in messages]
        options = {"tools": tools, "enable_thinking": thinking, "bos_token": "<s>", "eos_token": "</s>"}
        try:
            expected = tokenizer.render_text(messages, thinking, tools, True)
        except InvalidInputError:
            with pytest.raises((TemplateError, TypeError)):
                render(template, plain_messages, **options)
        else:
            assert render(template, plain_messages, **options) == expected
