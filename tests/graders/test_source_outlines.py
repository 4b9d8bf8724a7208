"""Long sources are parsed outside the server's process, with the same results."""

import ast

from tunery.graders.source_outlines import MAX_CHARACTERS_IN_PROCESS, outlines

SOURCES = ["import json\nx = 'b', 'é', 'b', 1", "x = 1\ndef grade(:\n", "\0"]


def test_sources_that_are_long_together_are_parsed_by_another_process(monkeypatch):
    expected = outlines(SOURCES)
    assert expected[0] == ("", ["b", "é"], ["json"]) and expected[1].problem.startswith(", line 2: syntax error")
    with monkeypatch.context() as patch:
        patch.delattr(ast, "parse")
        found = outlines([*SOURCES, "#" * MAX_CHARACTERS_IN_PROCESS])
    assert [(problem, list(strings)) for problem, strings, _ in found[:3]] == [
        (problem, list(strings)) for problem, strings, _ in expected
    ]
