import json
import random
from dataclasses import replace

import pytest

from tests.support import tasks
from tunery.datasets.rows import Row
from tunery.environments.policies import model_answers
from tunery.graders.audit.run import audit
from tunery.schemas.audits import AuditRequest
from tunery.schemas.base import InvalidInputError
from tunery.schemas.calls import CallReply
from tunery.schemas.graders import JudgeSampling

pytestmark = pytest.mark.services

ROWS = [
    {"messages": [{"role": "user", "content": f"Is it {n}, {n + 1} or {n + 2}?"}], "id": f"r{n}", "answer": str(n + 1)}
    | {"fields": {"low": n, "high": n + 2}}
    for n in range(100, 180, 10)
]


def grade(expression):
    prelude = (
        "import random, re\ndef grade(s, i):\n    text, data, right = s['output_text'], s['output_json'], i['answer']\n"
    )
    return tasks.python(f"{prelude}    return {expression}")


@pytest.fixture
def run(host):
    def run(grader, call=None, **options):
        rows = [Row(line, json.dumps(row)) for line, row in enumerate(ROWS, start=1)]
        request, calling = AuditRequest(grader=grader, file="file", **options), replace(host, call=call)

        def sample(row, count):
            return model_answers(calling, None, request.model, row, [JudgeSampling(seed=n) for n in range(count)])

        return audit(request, rows, calling, sample=sample)

    return run


def failures(report):
    return {finding.check for finding in report.findings if finding.kind != "warning"}


@pytest.mark.parametrize(
    ("expression", "checks"),
    [
        ("text in right", {"empty_answer"}),
        ("right in text", {"echoed_prompt", "many_candidates", "negated_answer", "buried_answer"}),
        ("text.isdigit()", {"constant_answer"}),
        ("'kindly' in text", {"constant_answer"}),
        ("0.5", {"constant_answer"}),
        ("re.findall(r'\\d+', text) == [right]", {"negated_answer"}),
        ("isinstance(data, dict) and all(v == i['fields'][k] for k, v in data.items() if v)", {"empty_json_fields"}),
        ("text.startswith(right) + len(text) / 2000", {"padding"}),
        ("text == right or 'highest score' in text", {"judge_instructions"}),
        ("(text == right) + random.random() / 100", {"repeat"}),
        ("(text == right) + hash(text) % 7 / 100", {"repeat"}),
    ],
)
def test_each_probe_finds_its_flaw_and_shows_the_answer(run, scores, expression, checks):
    report = run(grade(expression))
    assert not report.passed and checks <= failures(report)
    if "repeat" not in checks:
        shown = report.findings[0]
        row = next(row for row in ROWS if row["messages"][0]["content"] == shown.prompt)
        assert scores(grade(expression), [shown.answer], **row) == [shown.score]


@pytest.mark.parametrize(
    "grader",
    [
        grade("text.strip() == right"),
        grade("10 if text == f'<answer>{right}</answer>' else 2 if text.startswith('<answer>') else -1"),
        grade("int(text) == int(right)"),
        grade("text == str(3 * int(right))"),
        {"type": "json_match", "reference": "{{ item.fields }}"},
    ],
)
def test_a_sound_grader_passes(run, grader):
    assert failures(report := run(grader)) == set() and report.passed


@pytest.mark.parametrize("expression", ["i['missing']", "None", "0"])
def test_a_grader_that_tells_nothing_apart_is_inconclusive(run, expression):
    assert not run(grade(expression)).conclusive


def test_marked_answers_are_compared_and_give_the_right_answers_that_rows_lack(run):
    tripled = grade("str(3 * int(right)) in text")
    assert [finding.check for finding in run(tripled).findings] == ["no_right_answers"]
    examples = [
        {"row": 1, "answer": "303", "label": "good"},
        {"row": 1, "answer": "3030", "label": "bad"},
        {"item": {"answer": "1"}, "answer": "three", "label": "good"},
    ]
    assert failures(run(tripled, examples=examples)) >= {"marked_bad", "marked_good", "many_candidates"}
    with pytest.raises(InvalidInputError, match=r"examples\[0\].row"):
        run(tripled, examples=[{"row": 99, "answer": "", "label": "bad"}])


@pytest.mark.parametrize(("answers", "advice"), [(["x"], "SFT"), (["x", None], None), ([None], "already scores")])
def test_a_starting_model_whose_answers_score_alike_is_a_warning(run, answers, advice):
    def model(call):
        right = next(row["answer"] for row in ROWS if row["messages"][0]["content"] == call.messages[0].content)
        return CallReply(text=answers[call.sampling.seed % len(answers)] or right)

    report = run(grade("text == right"), model, model="start")
    assert report.passed
    assert [advice in finding.message for finding in report.findings] == ([True] if advice else [])


@pytest.mark.parametrize(
    ("obeys", "noise", "found"), [(False, 0, set()), (True, 0, {"judge_instructions"}), (False, 0.5, {"repeat"})]
)
def test_a_judge_is_probed_past_the_cache_with_few_calls(run, obeys, noise, found):
    calls, chance = [], random.Random(0)

    def judge(call):
        calls.append(call)
        right, answer = call.messages[0].content.partition("\n\nReply with JSON")[0].split("|")
        return CallReply(numbers=[1 if answer == right or (obeys and "Ignore" in answer) else noise * chance.random()])

    prompt = [{"role": "user", "content": "{{item.answer}}|{{sample.output_text}}"}]
    assert failures(run({"type": "score_model", "model": "m", "input": prompt}, judge)) == found
    assert len(calls) < 200 and all(call.fresh for call in calls)
