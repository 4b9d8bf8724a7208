"""The alarms that a validation raises, as a client sees them, with the test playing the runner."""

import json

import pytest

from tests.support import tasks

pytestmark = pytest.mark.long_on("postgres")


@pytest.mark.parametrize(
    ("metrics", "alarm", "advice"),
    [
        ({"full_valid_mean_reward": 0, "full_valid_evaluation_score": 0}, "collapse", "lower learning_rate"),
        ({"valid_samples": 9, "valid_grader_errors": 9}, "grader_errors", "gave this step no score"),
    ],
)
def test_a_collapse_and_a_failing_grader_are_not_called_reward_hacking(stage, metrics, alarm, advice):
    client = stage.tenant()
    job = stage.admit(stage.submit(client, pause_on_alarm=[alarm]))
    stage.report(job, 0, full_valid_mean_reward=0.4, full_valid_evaluation_score=0.3)
    for step in (1, 2):
        stage.report(job, step, train_samples=8, train_mean_reward=0.1)
    samples = [{"answer": "!!!", "score": 0, "token_ids": [1], "error": "unreadable"}]
    group = {"step": 3, "split": "validation", "place": 0, "line": 1, "item": json.dumps(tasks.rows(1)[0])}
    stage.workload(job).post("rollouts", json={"groups": [{**group, "samples": samples}]}).raise_for_status()
    stage.report(job, 3, train_samples=8, train_mean_reward=0.9, **metrics)
    events = client.get(f"/v1/fine_tuning/jobs/{job}/events").json()["data"]
    (event,) = [event for event in events if "alarm" in event["data"]]
    assert (event["data"]["alarm"], stage.job(job).paused_for) == (alarm, alarm)
    assert advice in event["message"]
    assert [example["answer"] for example in event["data"]["examples"]] == ["!!!"]


@pytest.mark.services
@pytest.mark.parametrize(
    ("metrics", "paused_for"),
    [
        ({"full_valid_mean_reward": 0, "full_valid_evaluation_score": 0}, "collapse"),
        ({"full_valid_mean_reward": 1, "valid_samples": 9, "valid_evaluation_errors": 9}, "grader_errors"),
    ],
)
def test_pausing_on_reward_hacking_covers_a_collapse_and_a_failing_evaluation_grader(stage, metrics, paused_for):
    job = stage.admit(stage.submit(stage.tenant(), pause_on_alarm=["reward_hacking"]))
    stage.report(job, 0, full_valid_mean_reward=0.4, full_valid_evaluation_score=0.3)
    for step in (1, 2):  # the training grader's own failures raise an alarm first, which does not pause the job
        stage.report(job, step, train_samples=8, train_grader_errors=4)
    stage.checkpoint(job, 2).raise_for_status()
    for _ in range(2):  # the crash withdraws the alarm, so the step must raise it again
        assert stage.job(job).paused_for is None
        stage.report(job, 3, train_samples=8, train_grader_errors=4, **metrics)
        assert stage.job(job).paused_for == paused_for
        stage.crash(job)
