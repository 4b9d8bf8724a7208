import pytest

from tunery.trainer_jobs.jobs.queue import Contender, Limits, reason_to_wait
from tunery.trainer_jobs.jobs.tables import JobRow


@pytest.mark.parametrize(
    ("own", "other", "running", "reason"),
    [
        ((0, 5, "job"), None, 0, None),
        ((2, 5, "job"), None, 2, "another of your jobs"),
        ((0, 5, "job"), None, 3, "free capacity"),
        ((0, 5, "older"), None, 0, "earlier jobs"),
        ((1, 1, "job"), (0, 9), 1, "another tenant"),
        ((0, 5, "job"), (0, 4), 0, "another tenant"),
        ((0, 5, "job"), (0, 6), 0, None),
        ((0, 5, "job"), (2, 0), 2, None),
    ],
)
def test_reason_to_wait(own, other, running, reason):
    contenders = [Contender(own[0], own[1], 0, own[2], "us")] + ([Contender(*other, 0, "x", "them")] if other else [])
    found = reason_to_wait("job", "us", contenders, running, Limits(total=3, per_tenant=2))
    assert found is None if reason is None else reason in found


def test_a_tenant_with_a_long_queue_does_not_starve_a_later_one(stage):
    stage.platform.settings.max_running_jobs = 1
    greedy, modest = stage.tenant(), stage.tenant()
    a = [stage.admit(stage.submit(greedy)) for _ in range(4)]
    b = [stage.admit(stage.submit(modest)) for _ in range(2)]
    assert "free capacity" in modest.get(f"/v1/fine_tuning/jobs/{b[0]}").json()["waiting_for"]
    assert "another of your jobs" in greedy.get(f"/v1/fine_tuning/jobs/{a[1]}/events").json()["data"][0]["message"]
    order = []
    while running := stage.running():
        order += running
        assert stage.job(running[0]).waiting_for is None
        stage.finish(running[0])
    assert order == [a[0], b[0], a[1], b[1], a[2], a[3]]


def test_both_limits_hold(stage):
    clients = [stage.tenant() for _ in range(3)]
    jobs = [stage.admit(stage.submit(client)) for client in clients for _ in range(2)]
    assert set(stage.running()) == {jobs[0], jobs[2]}
    assert len(stage.compute.states) == 2


def test_no_job_waits_for_ever(stage):
    client = stage.tenant()
    _, waiting = (stage.admit(stage.submit(client)) for _ in range(2))
    stage.change(JobRow, waiting, waiting_since=1)
    stage.reconcile()
    error = stage.job(waiting).error
    assert error["code"] == "queue_timeout"
    assert "another of your jobs" in error["message"]
