"""From an audit to a promotion, on the command line, with a real runner and engine."""

import csv
import json
import re

import pytest

from tests.support import tasks

TRL = """
from helpers import share

def letters(completions, **kwargs):
    return [share(c[0]['content']) for c in completions]

def brevity(completion_ids, completions, **kwargs):
    return [-len(ids) / 100 for ids in completion_ids]
"""
HELPERS = "def share(text):\n    return sum(c.isascii() and c.isalpha() for c in text) / 8\n"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "rewards.py").write_text(TRL)
    (tmp_path / "helpers.py").write_text(HELPERS)
    rows = "".join(f"row {at};{at:03}\r\n" for at in range(12))
    (tmp_path / "rows.csv").write_text(f"Question;Code\r\n{rows}", "utf-8-sig", newline="")
    (tmp_path / "gated.json").write_text(
        json.dumps({"type": "multi", "graders": {"a": "grader.py", "b": "saved:clean"}, "gates": ["b"]})
    )
    (tmp_path / "clean.json").write_text(json.dumps({"type": "forbidden", "phrases": ["forbidden"]}))
    return ["--data", "rows.csv", "--user-column", "question"]


@pytest.mark.services
def test_an_audit(tunery, tenant, files, tmp_path):
    exact = {"type": "string_check", "input": "{{sample.output_text}}", "reference": "{{item.code}}", "operation": "eq"}
    (tmp_path / "exact.json").write_text(json.dumps(exact))
    (tmp_path / "loose.json").write_text(json.dumps({**exact, "operation": "like"}))
    (tmp_path / "marks.jsonl").write_text('\r\n{"row": 8, "answer": "007", "label": "good"}\r\n', "utf-8-sig")
    sampled = ["--model", tasks.MODEL, "--max-completion-tokens", "2"]
    passed = tunery("graders", "audit", "exact.json", *files, "--examples", "marks.jsonl", *sampled).stdout
    assert re.search(r"Warning: .*\(SFT\) first.*Passed, on 12 rows, with right answers from item.code", passed, re.S)
    assert re.search(r"Answer +'not \d{3}' scores 1", tunery("graders", "audit", "loose.json", *files, code=6).stdout)
    assert (tenant.sdk.files.list(), tenant.used("output_tokens") > 48) == ([], True)


@pytest.mark.services
def test_review_revise_resume_evaluate_and_promote(tunery, tenant, outside, files, tmp_path):
    quick = {**tasks.QUICK, "batch_size": 8, "max_steps": 20, "review_every": 10}
    settings = [word for name, value in quick.items() for word in ("--set", f"{name}={value}")]
    graders = ["--grader", "rewards.py", "--evaluation-grader", "grader.py", "--validation", "rows.csv"]
    done = tunery("jobs", "create", "--model", tasks.MODEL, "--seed", "1", *files, *graders, *settings, "--json")
    job = json.loads(done.stdout)
    assert (job["status"], job["step"]) == ("paused", 10)
    assert "12 validation row(s) also occur in training" in done.stderr
    assert re.search(r"letters \d.* brevity -0", tunery("jobs", "rollouts", job["id"], "--sort", "highest").stdout)
    tunery("jobs", "rollouts", job["id"], "--step", "3", "--export", "step.csv")
    with (tmp_path / "step.csv").open(encoding="utf-8-sig", newline="") as file:
        assert len(list(csv.DictReader(file))) == 64
    tunery("graders", "save", "clean", "clean.json")
    assert "0 of 256 scores change" in tunery("jobs", "rescore", job["id"], "--grader", "rewards.py").stdout
    (tmp_path / "typo.json").write_text(json.dumps({"type": "citation", "reference": "{{ item.typo }}"}))
    assert (
        "line 2: the grader's {{ item.typo"
        in tunery("jobs", "resume", job["id"], "--grader", "typo.json", code=1).stderr
    )
    job = json.loads(tunery("jobs", "resume", job["id"], "--grader", "gated.json", "--json").stdout)
    assert re.search(r"1 to 10 +python +rewards\n.*from 11 +multi", tunery("jobs", "graders", job["id"]).stdout)
    assert tenant.metrics(job["id"])[-1]["train_parts"]["b"] == 1

    outside.answer = lambda _: "abcd"
    frontier = {"model": "frontier", "endpoint": "outside", "system": "Letters.", "input_price": 1, "output_price": 10}
    tunery("aliases", "set", "live", tasks.MODEL)
    models = [word for model in ("live", job["fine_tuned_model"], json.dumps(frontier)) for word in ("--model", model)]
    scoring = ["--grader", "grader.py", "--guard-rail", "clean=saved:clean", "--max-completion-tokens", "8"]
    shown = tunery("evaluations", "create", *models, *files, *scoring).stdout
    assert re.search(r"0.500 \(0.500 to 0.500\)\n.*Guard rail clean.*\$0.040000\n", shown, re.S)
    assert outside.requests[0]["messages"][0] == {"role": "system", "content": "Letters."}
    (evaluation,) = tenant.sdk.evaluations.list()
    assert tenant.used("output_tokens", job_id=evaluation.id) == 2 + sum(
        r.output_tokens for r in evaluation.results[:2]
    )
    assert re.search(
        r"Line 2: row 0\n.*frontier\n +0.500 +abcd", tunery("evaluations", "answers", evaluation.id).stdout, re.S
    )
    assert (
        "promoted"
        in tunery("promotions", "create", "live", job["fine_tuned_model"], "--evaluation", evaluation.id).stdout
    )
    assert (
        "worse than the incumbent"
        in tunery("promotions", "create", "live", tasks.MODEL, "--evaluation", evaluation.id, code=6).stdout
    )
    assert tenant.sdk.aliases.get("live").model == job["fine_tuned_model"]
