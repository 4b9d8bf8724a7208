"""What becomes of the steps that no checkpoint holds, with the test playing the runner."""

import json

import pytest

from tests.support import tasks
from tests.support.played import sample
from tunery.billing import ledger
from tunery.trainer_jobs.jobs import service as jobs
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.review import revisions

FLAT = {"train_samples": 2, "train_groups": 1, "groups_without_signal": 1}


@pytest.fixture
def client(stage):
    return stage.tenant()


@pytest.fixture
def job(stage, client):
    return stage.admit(stage.submit(client, pause_on_alarm=True))


def get(client, job, subpath="", **query):
    reply = client.get(f"/v1/fine_tuning/jobs/{job}/{subpath}".rstrip("/"), params=query).raise_for_status().json()
    return reply.get("data", reply)


def events(client, job, **query):
    return get(client, job, "events", order="asc", limit=100, **query)


def judge(stage, job, micros):
    charge = ledger.Charge(stage.job(job).tenant_id, "input_tokens", str(micros), micros, 10**6, "m", job_id=job)
    with stage.platform.db.write() as session:
        ledger.append(session, [charge])


def end(stage, job, **result):
    stage.workload(job).post("result", json=result).raise_for_status()
    stage.reconcile()


@pytest.mark.services
@pytest.mark.long_on("postgres")
@pytest.mark.parametrize(
    ("result", "spent"),
    [
        ({"preempted": True}, 1),
        ({"paused": True}, 1),
        ({"error": {"code": "out_of_memory", "message": "m"}}, 1),
        ({"error": {"code": "grader_failed", "message": "m"}}, 11),
    ],
)
def test_judges_are_refunded_by_step_however_late_the_checkpoint_is_saved(stage, client, job, result, spent):
    judge(stage, job, 1)
    stage.report(job, 1)
    judge(stage, job, 10)
    stage.checkpoint(job, 1).raise_for_status()
    end(stage, job, **result)
    assert get(client, job)["spent_micros"] == spent


@pytest.mark.long_on("postgres")
def test_a_first_validation_is_kept_paid_for_and_repeated_only_for_a_new_grader(stage, client, job):
    def is_validated():
        return stage.workload(job).get("spec").raise_for_status().json()["checkpoint_step"] == 0

    judge(stage, job, 1)
    stage.report(job, 0)
    judge(stage, job, 10)
    end(stage, job, paused=True)
    assert get(client, job)["spent_micros"] == 1
    assert is_validated()
    stage.change(JobRow, job, grader_version=2)
    assert not is_validated()
    judge(stage, job, 100)
    stage.crash(job)
    judge(stage, job, 1000)
    stage.report(job, 0)
    stage.crash(job)
    assert get(client, job)["spent_micros"] == 1001
    assert is_validated()


def test_a_job_cancelled_after_a_restart_shows_nothing_beyond_its_step(stage, client, job):
    for step in range(1, 6):
        stage.report(job, step, [("a", 0)], **FLAT)
    stage.checkpoint(job, 2).raise_for_status()
    stage.crash(job)
    jobs.request_cancel(stage.platform, stage.job(job).tenant_id, job)
    stage.reconcile()
    assert [event["data"]["step"] for event in events(client, job) if "step" in event["data"]] == [1, 2]
    assert [rollout["step"] for rollout in get(client, job, "rollouts")] == [2, 1]
    assert get(client, job)["step"] == 2


def test_a_client_that_follows_the_job_keeps_its_cursor_and_sees_the_steps_again(stage, client, job):
    stage.report(job, 1)
    stage.report(job, 2, reward=1)
    stage.checkpoint(job, 1).raise_for_status()
    cursor = events(client, job)[-1]["id"]
    stage.crash(job)
    stage.report(job, 2, reward=2)
    notice, replayed = [event["data"] for event in events(client, job, after=cursor) if event["data"]]
    assert (notice, replayed["reward"]) == ({"discarded_from_step": 2}, 2)


@pytest.mark.services
@pytest.mark.long_on("postgres")
@pytest.mark.parametrize("also_requested", [False, True])
def test_a_discarded_steps_alarm_is_withdrawn_with_its_pause_and_can_be_raised_again(
    stage, client, job, also_requested
):
    for step in range(1, 6):
        stage.report(job, step, **FLAT)
    stage.checkpoint(job, 4).raise_for_status()
    if also_requested:
        revisions.request_pause(stage.platform, stage.job(job).tenant_id, job)
    stage.crash(job)
    assert stage.job(job).paused_for == ("request" if also_requested else None)
    revisions.request_resume(stage.platform, stage.job(job).tenant_id, job, None)
    stage.reconcile()
    stage.report(job, 5, **FLAT)
    assert stage.job(job).paused_for == "no_variance"
    assert sum("alarm" in event["data"] for event in events(client, job)) == 1


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_mark_on_a_discarded_rollout_does_not_pass_to_its_successor(stage, client, job):
    for answer in ("discarded", "kept"):
        stage.crash(job)
        stage.report(job, 1, [(answer, 1)])
        (rollout,) = get(client, job, "rollouts")
        client.put(f"/v1/fine_tuning/jobs/{job}/marks/{rollout['id']}", json={"label": "bad"}).raise_for_status()
    assert [mark["answer"] for mark in get(client, job, "marks")] == ["kept", "discarded"]


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_rollouts_that_cannot_be_stored_get_one_warning(stage, client, job):
    stage.platform.settings.rollout_megabytes = 0.01
    for step in (1, 2):
        stage.report(job, step, [("x" * 20_000, 1)])
    (warning,) = [event["message"] for event in events(client, job) if event["level"] == "warn"]
    assert "not stored, most recently at step 2" in warning


@pytest.mark.long_on("postgres")
def test_a_follower_sees_a_new_graders_first_validation_and_the_time_that_a_crash_adds(stage, client, job):
    stage.report(job, 0, reward=1)
    cursor = events(client, job)[-1]["id"]
    stage.change(JobRow, job, grader_version=2)
    stage.report(job, 0, reward=2)
    assert [event["data"]["reward"] for event in events(client, job, after=cursor)] == [2]
    stage.report(job, 9)
    stage.change(JobRow, job, estimate={"seconds": 100, "remaining_seconds": 10})
    stage.crash(job)
    assert stage.job(job).estimate["remaining_seconds"] == 100


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_follower_is_told_when_only_an_unfinished_steps_rollouts_are_discarded(stage, client, job):
    group = {"step": 1, "split": "training", "place": 0, "line": 1, "item": json.dumps(tasks.rows(1)[0])}
    stage.workload(job).post("rollouts", json={"groups": [{**group, "samples": [sample("a")]}]}).raise_for_status()
    stage.crash(job)
    assert {"discarded_from_step": 1} in [event["data"] for event in events(client, job)]
