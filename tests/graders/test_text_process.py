"""Long checks of text leave the server's process, and give the same scores there."""

import json
import unicodedata
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.graders import text_checks, text_process
from tunery.graders.builtin import check_text
from tunery.graders.types import Answer
from tunery.grading.saved.pinning import from_json

CHECKS = [
    ({"type": "string_check", "input": "{{sample.output_text}}", "reference": "a", "operation": "eq"}, "a"),
    ({"type": "amount", "reference": "{{item.price}}", "currency": "USD"}, "$2.50"),
    ({"type": "json_match", "reference": "{{item}}"}, '{"price": 2.5, "extra": 1}'),
    ({"type": "citation", "reference": "4.2"}, "See clause 4.2"),
    ({"type": "length", "max_words": 5}, "cut off"),
    ({"type": "forbidden", "phrases": ["sorry"]}, "Sorry!"),
    ({"type": "citation", "reference": "{{item.missing}}"}, ""),
]


def test_the_child_process_scores_as_the_server_would(tmp_path, monkeypatch):
    monkeypatch.setattr(text_process, "MAX_BYTES_IN_PROCESS", 0)
    pids = set()
    with closing(text_process.TextProcess(tmp_path, pids.add)) as process:
        for definition, answer in CHECKS:
            names = {"sample": Answer(answer, "length").sample, "item": {"price": 2.5}}
            assert process.check_text(from_json(definition), names) == check_text(from_json(definition), names)
    assert len(pids) == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_the_server_checks_only_short_text_in_its_own_process(stage, monkeypatch):
    checked_here = []
    monkeypatch.setattr(text_checks, "json_match", lambda answer, _: checked_here.append(answer) or 1.0)
    client = stage.tenant()
    for fields in ({"a": 1}, {"a": "1" * text_process.MAX_BYTES_IN_PROCESS}):
        grader = {"type": "json_match", "reference": "{{item}}"}
        body = {"grader": grader, "model_sample": json.dumps(fields), "item": fields}
        assert client.post("/v1/fine_tuning/alpha/graders/run", json=body).json()["reward"] == 1
    assert checked_here == ['{"a": 1}']


@given(
    st.integers(240, 260),
    st.text("e\u0301\u0316か\u3099\uff76\uff9e\u1100\u1161\u11a8\u314f\u0b47\u0b3e ", max_size=30),
)
def test_normalising_in_pieces_changes_no_result(padding, ending):
    text = "字" * padding + ending
    assert text_checks.normalise(text) == " ".join(unicodedata.normalize("NFKC", text).split())


def test_a_long_run_of_accents_is_normalised_in_short_pieces(monkeypatch):
    lengths = []
    normalize = unicodedata.normalize
    monkeypatch.setattr(unicodedata, "normalize", lambda form, text: lengths.append(len(text)) or normalize(form, text))
    assert text_checks.avoids("a" + "\u0301\u0316" * 5000 + " sorry", ["sorry"]) == 0
    assert max(lengths) < 300
