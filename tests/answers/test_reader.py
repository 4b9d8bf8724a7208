import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.answers.layout import Layout
from tunery.answers.reader import AnswerReader
from tunery.catalog.shipped import SHIPPED

CALL = '{"name": "f", "arguments": {"a": "é"}}'
F = ("f", '{"a": "é"}')
TOOLS, OPENED, POSSIBLE = Layout(calls="tagged"), Layout("opened"), Layout("possible")


def read(layout, *pieces):
    reader = AnswerReader(layout)
    parts = [reader.read(piece, last=False) for piece in pieces[:-1]] + [reader.read(pieces[-1], last=True)]
    calls = [(call.name, call.arguments) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@pytest.mark.parametrize(
    ("layout", "text", "expected"),
    [
        (Layout(), " <think>a</think> b ", ("", " <think>a</think> b ", [])),
        (OPENED, "<think>\na\n</think>\n\nb ", ("a", "b ", [])),
        (OPENED, "a </think>b</think>", ("a", "b</think>", [])),
        (OPENED, "cut off ", ("cut off", "", [])),
        (POSSIBLE, "\n<think>a</think>b", ("a", "b", [])),
        (POSSIBLE, " b <think>", ("", " b <think>", [])),
        (POSSIBLE, "<thi", ("", "<thi", [])),
        (TOOLS, f"a\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>\n", ("", "a", [F, F])),
        (TOOLS, f"<tool_call>{CALL}", ("", "", [F])),
        (TOOLS, '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", "{}")])),
        (
            TOOLS,
            f"a <tool_call>{{bad</tool_call> <tool_call>{CALL}</tool_call>",
            ("", "a <tool_call>{bad</tool_call>", [F]),
        ),
        (TOOLS, '<tool_call>{"name": "f", "arguments": 1}', ("", '<tool_call>{"name": "f", "arguments": 1}', [])),
        (TOOLS, '<tool_call>{"name": "</tool_call>"}</tool_call>', ("", "", [("</tool_call>", "{}")])),
        (TOOLS, "1 < 2 <tool", ("", "1 < 2 <tool", [])),
        (Layout("opened", "tagged"), f"<tool_call>{CALL}</think>b", (f"<tool_call>{CALL}", "b", [])),
        (Layout(calls="bare"), CALL, ("", "", [F])),
        (Layout(calls="bare"), CALL[:9], ("", CALL[:9], [])),
    ],
)
def test_an_answer_is_split_alike_whole_and_by_characters(layout, text, expected):
    assert read(layout, text) == read(layout, *text, "") == expected


FRAGMENTS = ["<think>", "</think>", "<tool_call>", "</tool_call>", CALL, '{"name": "', '"}', " ", "\n", "a", "<"]


@given(
    st.builds(Layout, st.sampled_from([None, "possible", "opened"]), st.sampled_from([None, "tagged", "bare"])),
    st.lists(st.sampled_from(FRAGMENTS), max_size=14).map("".join),
    st.integers(1, 9),
)
def test_where_the_text_is_cut_makes_no_difference(layout, text, size):
    assert read(layout, *(text[at : at + size] for at in range(0, len(text), size)), "") == read(layout, text)


def test_a_huge_number_in_a_call_does_not_become_invalid_json():
    text = '<tool_call>{"name": "f", "arguments": {"a": 1e999}}'
    assert read(TOOLS, text) == ("", text, [])


def test_a_qwen3_answer_that_skips_its_reasoning_is_content():
    assert read(Layout.of(SHIPPED[2], thinking=True, tools=[{"function": {"name": "f"}}]), f"4<tool_call>{CALL}") == (
        "",
        "4",
        [F],
    )
