"""Marks, and revised graders for several tasks, on the command line."""

import json
import re

import pytest

from tests.support import tasks
from tunery import Task

pytestmark = [pytest.mark.services, pytest.mark.long]


def test_marks_are_listed_and_two_tasks_graders_are_revised_together(tunery, tenant, tmp_path):
    both = [Task(name, data=tasks.rows(2), grader=tasks.python(tasks.LETTERS)) for name in "ab"]
    job = tenant.sdk.jobs.create(model=tasks.MODEL, tasks=both, max_steps=2, review_every=1, **tasks.QUICK)
    tenant.sdk.jobs.wait(job, timeout=120)
    assert "No answer is marked" in tunery("jobs", "marks", job.id).stdout
    (rollout,) = tenant.sdk.jobs.rollouts(job, limit=1)
    tunery("jobs", "mark", job.id, rollout.id, "good")
    listed = tunery("jobs", "marks", job.id).stdout
    assert re.search(rf"{rollout.id}, {rollout.task}, step 1, {rollout.group}\n +Prompt +row \d\n +Good", listed)
    (tmp_path / "zero.py").write_text("def grade(sample, item): return 0")
    audit = ["graders", "audit", "zero.py", "--data", "rows.jsonl", "--job", job.id, "--task", rollout.task]
    assert f"{rollout.id} of {job.id}" in tunery(*audit, code=6).stdout
    tunery("jobs", "unmark", job.id, rollout.id)
    assert tenant.sdk.jobs.marks(job) == []

    tunery("graders", "save", "zero", "zero.py", "--expected-version", "0")
    assert "Version 1" in tunery("graders", "save", "zero", "grader.py", "--expected-version", "0", code=1).stderr
    revised = ["--task-grader", "a=zero.py", "--task-grader", "b=saved:zero", "--no-wait", "--json"]
    stale = tunery("jobs", "resume", job.id, *revised, "--expected-grader-version", "2", code=1)
    assert "version 1, not 2" in stale.stderr
    for verb in ("fork", "resume"):
        method = json.loads(tunery("jobs", verb, job.id, *revised).stdout)["method"]["reinforcement"]
        assert [task["grader"]["name"] for task in method["tasks"]] == ["zero", "zero@1"]
