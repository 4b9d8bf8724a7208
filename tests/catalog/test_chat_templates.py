"""Real models' templates come from the installed TRL."""

from pathlib import Path

import pytest
import trl

from tests.support import tiny
from tunery.catalog.chat_templates import Abilities, abilities
from tunery.schemas.base import InvalidInputError

REAL = Path(trl.__file__).with_name("chat_templates")


@pytest.mark.parametrize(
    ("name", "tool_parser", "thinking"),
    [
        ("qwen3", "hermes", "optional"),
        ("qwen3_training", "hermes", "optional"),
        ("qwen2_5", "hermes", "never"),
        ("llama3_2", None, "never"),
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
