"""Whole jobs on the tiny model, through a real server and runner."""

import statistics

import pytest

from tests.support import tasks
from tests.support.server import eventually
from tunery import JobFailedError


def run(tenant, *arguments, **options):
    return tenant.sdk.jobs.wait(tasks.start(tenant, *arguments, **options), timeout=120)


def test_reward_rises_and_each_step_has_one_event(trained):
    tenant, job = trained
    start, *steps = metrics = tenant.metrics(job)
    rewards = [data["train_mean_reward"] for data in steps]
    assert [data["step"] for data in metrics] == list(range(25))
    assert [data["step"] for data in metrics if "full_valid_mean_reward" in data] == [0, 8, 16, 24]
    assert statistics.fmean(rewards[-4:]) > statistics.fmean(rewards[:4]) + 0.2
    assert steps[-1]["full_valid_mean_reward"] > start["full_valid_mean_reward"]
    (warning,) = [event.message for event in tenant.sdk.jobs.events(job) if event.level != "info"]
    assert warning.startswith("3 validation row(s) also occur in training") and "line 1, line 2, line 3." in warning
    # Dedicated time is rounded up to a whole second, and both timestamps are rounded down.
    assert 0 < tenant.used("training_seconds", job_id=job.id) <= job.finished_at - job.created_at + 1


def test_a_job_starts_from_an_earlier_model(trained):
    tenant, first = trained
    job = run(tenant, model=first.fine_tuned_model, validation=tasks.rows(3), max_steps=1)
    assert tenant.metrics(job)[0]["full_valid_mean_reward"] == tenant.metrics(first)[-1]["full_valid_mean_reward"]


def test_one_row_and_equal_scores_train_for_the_steps_asked_with_a_warning(tenant):
    job = run(tenant, "def grade(sample, item): return 0.1", tasks.rows(1), batch_size=4, max_steps=7)
    assert [(data["step"], data["train_samples"]) for data in tenant.metrics(job)] == [(n, 32) for n in range(1, 8)]
    (warning,) = [event for event in tenant.sdk.jobs.events(job) if event.level == "warn"]
    assert (warning.data["alarm"], [each["score"] for each in warning.data["examples"]]) == ("no_variance", [0.1] * 3)
    assert "Nothing can be learned" in warning.message


MIXED = """
def grade(sample, item):
    print("row", item["at"])
    while item["at"] == 0:
        pass
    return [0, lambda: 1 / 0, lambda: float("nan"), lambda: None, lambda: 1][item["at"]]()
"""


@pytest.mark.parametrize(("error_score", "mean", "unscored"), [("auto", 0.25, 1), ("skip", 1, 4)])
@pytest.mark.services
def test_a_loop_an_exception_and_nan_are_counted_errors_in_training_and_validation(tenant, error_score, mean, unscored):
    rows = tasks.rows(5)
    options = {"grader_timeout_seconds": 0.5, "grader_error_score": error_score}
    job = run(tenant, MIXED, rows, validation=rows, batch_size=5, group_size=2, max_steps=1, **options)
    step = tenant.metrics(job)[-1]
    assert (step["train_mean_reward"], step["train_grader_errors"], step["train_unscored"]) == (mean, 6, 2 * unscored)
    assert (step["full_valid_mean_reward"], step["valid_grader_errors"], step["valid_unscored"]) == (mean, 3, unscored)
    messages = "\n".join(event.message for event in tenant.sdk.jobs.events(job))
    assert "row 0\nrow 1\nrow 2\nrow 3\nrow 4" in messages
    assert "validation_file, line 1:\nThe grader ran for more than 0.5 seconds" in messages


def test_a_grader_that_fails_on_nearly_everything_ends_the_job_with_its_traceback(tenant):
    with pytest.raises(JobFailedError) as failure:
        run(tenant, "def grade(sample, item):\n    return item['answer']", max_steps=500)
    job = failure.value.job
    assert (job.error.code, job.fine_tuned_model) == ("grader_failed", None)
    assert 'File "grader.py", line 2' in job.error.message
    assert "KeyError: 'answer'" in job.error.message
    assert job.step < 3


@pytest.mark.services
def test_a_job_paused_with_the_stock_client_ends_as_an_unbroken_one_does(server, trained):
    tenant, unbroken = trained
    job = tasks.start(tenant, validation=tasks.rows(3), max_steps=24, eval_interval=8, batch_size=8)
    eventually(lambda: tenant.sdk.jobs.get(job).step)
    assert tenant.openai.fine_tuning.jobs.pause(job.id).status == "paused"
    assert not server.workloads("tunery.runner train")
    latest = tenant.sdk.jobs.checkpoints(job)[0]
    assert latest.step_number == tenant.sdk.jobs.get(job).step < 24
    assert tenant.sdk.chat(latest.fine_tuned_model_checkpoint, "hi", max_tokens=1).usage.completion_tokens == 1
    assert tenant.openai.fine_tuning.jobs.resume(job.id).status in ("queued", "running")
    tenant.sdk.jobs.wait(job, timeout=120)
    assert [data.get("train_mean_reward") for data in tenant.metrics(job)] == [
        data.get("train_mean_reward") for data in tenant.metrics(unbroken)
    ]


def test_a_row_without_a_field_that_the_grader_names_fails_admission(tenant):
    grader = {"type": "json_match", "reference": "{{ item.booking }}"}
    with pytest.raises(JobFailedError, match=r"training_file, line 3: the grader's \{\{ item.booking"):
        run(tenant, grader=grader, data=[*tasks.rows(2, booking={"a": 1}), *tasks.rows(1)])


@pytest.mark.services
def test_a_job_that_starts_again_does_not_repeat_its_first_validation(server, tenant):
    grader = "import time\ndef grade(sample, item):\n    time.sleep(item['seconds'])\n    return 1"
    options = {"validation": tasks.rows(1, seconds=0), "batch_size": 1, "group_size": 2, "max_steps": 1}
    job = tasks.start(tenant, grader, tasks.rows(1, seconds=2), **options)

    def first_validation():
        listing = tenant.sdk.jobs.rollouts(job, step=0, split="validation")
        return [rollout.id for rollout in listing]

    eventually(lambda: tenant.metrics(job), 120)
    (runner,) = server.workloads("tunery.runner train")
    runner.kill()
    before = first_validation()
    tenant.sdk.jobs.wait(job, timeout=120)
    assert "It will start again" in str(tenant.sdk.jobs.events(job))
    assert before and first_validation() == before
