import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tunery.graders import text_checks
from tunery.graders.types import Answer
from tunery.schemas.base import InvalidInputError

TEXT = {"input": "{{sample.output_text}}", "reference": "{{ item.right }}"}
SHOP = "CREATE TABLE t (name, price); INSERT INTO t VALUES ('a', 2), ('b', 1), ('c', 9);"


@pytest.mark.parametrize(
    ("operation", "expected"),
    [("eq", [1, 0, 0]), ("ne", [0, 1, 1]), ("neq", [0, 1, 1]), ("like", [1, 1, 0]), ("ilike", [1, 1, 1])],
)
def test_string_check(scores, operation, expected):
    grader = {"type": "string_check", **TEXT, "operation": operation}
    assert scores(grader, ["Leeds", "to Leeds", "LEEDS"], right="Leeds") == expected


def test_templates_follow_paths_and_never_read_an_answer_as_a_template(replies):
    grader = {
        "type": "string_check",
        "input": "{{ sample.output_json.a[1] }}",
        "reference": "{{item['b c']}}",
        "operation": "eq",
    }
    answers = ['{"a": [0, "x"]}', '{"a": [0, "{{item[\'b c\']}}"]}', "no JSON"]
    right, injected, missing = replies(grader, answers, **{"b c": "x"})
    assert (right.value, injected.value, missing.error_kind) == (1, 0, "invalid_variable_error")
    with pytest.raises(InvalidInputError, match="must start with sample or item"):
        replies({**grader, "input": "{{ smaple.output_text }}"}, [])


@pytest.mark.parametrize("metric", ["fuzzy_match", "bleu", "gleu", "rouge_2", "rouge_l"])
def test_text_similarity_orders_answers_in_any_script(scores, metric):
    right = "آپ کا پارسل کل صبح پہنچے گا"
    grader = {"type": "text_similarity", **TEXT, "evaluation_metric": metric}
    same, near, far = scores(grader, [right, "آپ کا پارسل آج شام پہنچے گا", "hello"], right=right)
    assert same == pytest.approx(1) and same > near > far == 0


@pytest.mark.parametrize("metric", ["meteor", "cosine"])
def test_a_metric_that_needs_a_download_is_refused_by_name(scores, metric):
    with pytest.raises(ValueError, match=f"{metric} is not supported"):
        scores({"type": "text_similarity", **TEXT, "evaluation_metric": metric}, [])


def test_amount(scores):
    right = ["$1,250.50", "Your refund is 1250.5 USD.", "1.250,50 dollars", "**US$ 1250.50**"]
    wrong = [
        "1250.50",
        "€1250.50",
        "$125.05",
        "-$1250.50",
        "$1250.50 or $3",
        "not $1250.50",
        "over $1250.50",
        "$1250.50k",
        "",
    ]
    assert scores({"type": "amount", **TEXT}, right + wrong, right="USD 1250.50") == [1] * 4 + [0] * 9
    assert scores(
        {"type": "amount", **TEXT, "currency": "PKR", "tolerance": 1}, ["Rs. 500", "Rs 502"], right=499.5
    ) == [1, 0]


def test_json_match(scores):
    answers = {
        '```json\n{"zip": "007", "to": {"city": " LEEDS "}, "n": "3.0"}\n```': 1,
        '{"zip": 7, "to": {"city": "Leeds"}, "n": 3}': 2 / 3,
        '{"zip": "007", "to": {"city": ""}, "n": 3}': 2 / 3,
        '{"zip": "007", "n": 3}': 2 / 3,
        '{"zip": "007", "to": {"city": "Leeds"}, "n": 3, "more": 1}': 3 / 4,
        '{"zip": "007", "zip": "008"}': 0,
        "{}": 0,
        "[" * 100_000: 0,
    }
    right = {"zip": "007", "to": {"city": "Leeds"}, "n": 3}
    assert scores({"type": "json_match", **TEXT}, answers, right=right) == list(answers.values())


def test_sql_is_judged_by_its_rows_and_can_only_read(scores, tmp_path):
    answers = {
        "```sql\nselect name from t where price <= 2 order by price\n```": 1,
        "SELECT name FROM t": 0,
        "SELECT 'a' UNION SELECT 'b'": 0,
        "DELETE FROM t": 0,
        f"ATTACH '{tmp_path}/x' AS x": 0,
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r) SELECT max(n) FROM r": 0,
        "SELECT name FROM t WHERE name < 'c'": 1,
    }
    grader = {"type": "sql", **TEXT, "setup": SHOP}
    assert scores(grader, answers, right="SELECT name FROM t WHERE price < 5") == list(answers.values())
    assert scores(grader, ["SELECT name FROM t"], right="SELECT name FROM t ORDER BY price") == [0]


def test_citation(scores):
    right = ["4.2(b)", "Under clause 4.2 (b), you cannot return it.", "No, § 4.2(b) does not allow it."]
    wrong = [
        "Clause 4.2",
        "Clause 14.2(b)",
        "Clauses 4.2(b) and 5",
        "It is not clause 4.2(b).",
        "Section 4.2(b) or section 7",
        "",
    ]
    assert scores({"type": "citation", **TEXT}, right + wrong, right="4.2(b)") == [1] * 3 + [0] * 6


def test_length_and_forbidden_phrases(scores):
    assert scores({"type": "length", "max_words": 2}, ["a b", "a b c", " ", Answer("a", "length")]) == [1, 0, 0, 0]
    answers = ["We promise.", "I **GUARAN\u200bTEE**  a refund", "guaranteed", "我们保证退款"]
    assert scores({"type": "forbidden", "phrases": ["guarantee a refund", "保证"]}, answers) == [1, 0, 1, 0]


def test_parts_combine_by_mean_weights_formula_and_gate(replies, scores):
    parts = {
        "right": {"type": "string_check", **TEXT, "operation": "like"},
        "short": {"type": "length", "max_words": 1},
    }
    multi, answers = {"type": "multi", "graders": parts}, ["x", "x y", "y", "y y"]
    assert scores(multi, answers, right="x") == [1, 0.5, 0.5, 0]
    assert scores({**multi, "weights": {"right": 3, "short": -1}}, answers, right="x") == [2, 3, -1, 0]
    assert scores({**multi, "calculate_output": "max(right, 0.5) * 2 ^ short"}, answers, right="x") == [2, 1, 1, 0.5]
    gated = replies({**multi, "gates": ["right"]}, answers, right="x")
    assert [reply.value for reply in gated] == [1, 0, 0, 0]
    assert gated[2].parts == {"right": 0, "short": 1}
    assert replies({**multi, "calculate_output": "1 / right"}, ["y"], right="x")[0].error_kind == "formula_parse_error"


@pytest.mark.parametrize("formula", ["other", "a.real", "__import__('os')", "(" * 400 + "a", "a if a else a", "min()"])
def test_a_formula_is_only_arithmetic(scores, formula):
    with pytest.raises(InvalidInputError, match="calculate_output"):
        scores({"type": "multi", "graders": {"a": {"type": "length", "max_words": 1}}, "calculate_output": formula}, [])


def every_check(answer):
    checks = (
        text_checks.amount(answer, "$5", None, 0),
        text_checks.json_match(answer, {"a": 1}),
        text_checks.citation(answer, "4.2"),
    )
    return [*checks, text_checks.avoids(answer, ["a b"])]


@given(st.text("0123456789.,$-(){}[]\"': aclause§\n", max_size=40) | st.text(max_size=20))
def test_any_answer_gets_a_score(answer):
    assert all(0 <= score <= 1 for score in every_check(answer))


@pytest.mark.parametrize("unit", ["1", "1.", "1,", "clause 1 ", "§", "a", " ", "1(a)", "```"])
def test_no_answer_makes_a_pattern_run_away(unit):
    started = time.process_time()
    every_check(unit * (100_000 // len(unit)) + "!")
    assert time.process_time() - started < 10  # quadratic time would take minutes


@pytest.mark.parametrize(
    ("grader", "right", "good", "bad"),
    [
        (
            {"type": "amount"},
            "$40",
            ["I'm refunding $40.", "No problem, your refund is $40.", "40 US dollars", "$40. It is not taxed."],
            [
                "$.40",
                "minus $40",
                "NZD $40",
                "Up to $40",
                "approximately $40",
                "probably $40",
                "$40 is wrong",
                "$40 million",
            ],
        ),
        (
            {"type": "citation"},
            "4.2",
            [
                "Refunds are not allowed under clause 4.2.",
                "Clause **4.2**",
                "Clause: 4.2",
                "See 4.2.",
                "Section 4.2 (fees) applies",
                "Clause 4.2, 30 days notice applies",
            ],
            [
                "Clause 4.2; also 4.1, 4.3",
                "Clause 4.2 does not apply",
                "It is not under clause 4.2",
                "Clause 4.2 or 5",
                "not 4.2",
            ],
        ),
        ({"type": "json_match"}, {"a": 1}, ['```json \r\n{"a": 1}\r\n```', '```json{"a": 1}```'], []),
        (
            {"type": "sql", "setup": SHOP},
            "SELECT count(*) FROM t",
            ["SELECT count(name) FROM t"],
            ["SELECT 3 FROM t LIMIT 1"],
        ),
        ({"type": "sql", "setup": SHOP}, "SELECT name FROM t WHERE price = 2", [], ["SELECT 'a' FROM sqlite_master"]),
        (
            {"type": "sql", "setup": SHOP},
            "SELECT name FROM t ORDER BY price > 5",
            ["SELECT name FROM t ORDER BY price"],
            ["SELECT name FROM t ORDER BY price DESC"],
        ),
    ],
)
def test_plain_answers_score_and_sly_ones_do_not(scores, grader, right, good, bad):
    found = scores({**grader, **TEXT}, good + bad, right=right)
    assert dict(zip(good + bad, found, strict=True)) == dict.fromkeys(good, 1) | dict.fromkeys(bad, 0)


def test_words_in_any_script_and_a_reference_that_is_no_number(scores, replies):
    grader = {"type": "forbidden", "phrases": ["100%", "C++", "कीमा"]}
    assert scores(grader, ["100 people", "Grade C", "काम", "100 %", "c++"]) == [1, 1, 1, 0, 0]
    assert scores({"type": "length", "max_words": 5}, ["好" * 6, "a" * 500, "好的"]) == [0, 0, 1]
    assert replies({"type": "amount", **TEXT, "currency": "$"}, ["$1"], right=float("nan"))[0].error
