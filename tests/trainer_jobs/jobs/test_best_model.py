"""A job's best model is compared with the model that it started from."""

import pytest

from tests.support import tasks
from tunery.accounts.webhooks import service as webhooks
from tunery.trainer_jobs.jobs.tables import JobRow

REWARD = "full_valid_mean_reward"
SCORE = "full_valid_evaluation_score"
LOSS = "full_valid_loss"


@pytest.mark.services
@pytest.mark.long_on("postgres")
@pytest.mark.parametrize(
    ("start", "checkpoint", "grader_version", "names_start", "beat_start"),
    [
        ({REWARD: 0.1, SCORE: 0.267}, {REWARD: 1, SCORE: 0}, 1, True, False),
        ({REWARD: 0.1, SCORE: 0.267}, {REWARD: 0, SCORE: 0.3}, 2, False, True),
        ({REWARD: 0.1, SCORE: 0.267}, {REWARD: 1}, 1, True, False),
        ({REWARD: 0.5}, {REWARD: 0.5}, 1, False, False),
        ({REWARD: 0.5}, {REWARD: 0.1}, 2, False, None),
        ({LOSS: 1}, {LOSS: 2}, 1, True, False),
    ],
)
def test_the_job_its_events_and_its_webhook_say_when_nothing_beat_the_start(
    stage, monkeypatch, start, checkpoint, grader_version, names_start, beat_start
):
    emitted = []
    monkeypatch.setattr(webhooks, "emit", lambda *arguments: emitted.append(arguments[-1]))
    client = stage.tenant()
    job = stage.admit(stage.submit(client))
    stage.report(job, 0, **start)
    stage.change(JobRow, job, grader_version=grader_version)
    stage.checkpoint(job, 5, metrics=checkpoint).raise_for_status()
    stage.finish(job)
    shown = client.get(f"/v1/fine_tuning/jobs/{job}").json()
    best_model = tasks.MODEL if names_start else f"{shown['fine_tuned_model']}:ckpt-step-5"
    for described in (shown, emitted[-1]):
        assert (described["best_model"], described["beat_start"]) == (best_model, beat_start)
    latest = client.get(f"/v1/fine_tuning/jobs/{job}/events").json()["data"][0]
    assert latest["message"].startswith("No checkpoint beat") == (beat_start is False)


@pytest.mark.services
@pytest.mark.long_on("postgres")
def test_a_starting_model_that_has_been_deleted_is_not_named(stage):
    client = stage.tenant()
    parent = stage.admit(stage.submit(client))
    stage.checkpoint(parent, 5).raise_for_status()
    stage.finish(parent)
    start = stage.job(parent).fine_tuned_model
    job = stage.admit(stage.submit(client, model=start))
    stage.report(job, 0, **{REWARD: 0.5})
    stage.checkpoint(job, 5, score=0.1).raise_for_status()
    stage.finish(job)
    assert client.get(f"/v1/fine_tuning/jobs/{job}").json()["best_model"] == start
    client.delete(f"/v1/models/{start}").raise_for_status()
    shown = client.get(f"/v1/fine_tuning/jobs/{job}").json()
    assert (shown["best_model"], shown["beat_start"]) == (f"{shown['fine_tuned_model']}:ckpt-step-5", False)
