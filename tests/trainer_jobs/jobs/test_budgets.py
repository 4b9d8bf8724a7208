"""Budgets and caps on jobs, deployments and evaluations, and what faults cost."""

import pytest

from tests.support import tasks
from tests.support.server import eventually
from tunery import APIError
from tunery.billing import ledger
from tunery.core.tables import AttemptRow
from tunery.serving.pools import reconciler as pool_reconciler
from tunery.trainer_jobs.review import revisions


def get(client, job):
    return client.get(f"/v1/fine_tuning/jobs/{job}").json()


@pytest.mark.parametrize("limit", ["budget", "account", "key"])
def test_time_that_is_not_billed_yet_pauses_a_job_until_its_limit_is_raised(stage, limit):
    client = stage.tenant()
    job = stage.admit(stage.submit(client))
    path = {
        "budget": f"/v1/fine_tuning/jobs/{job}",
        "account": "/v1/billing",
        "key": f"/v1/keys/{stage.job(job).key_id}",
    }[limit]
    field = "budget_micros" if limit == "budget" else "monthly_cap_micros"
    client.patch(path, json={field: 1000}).raise_for_status()
    for seconds, pausing in [(9.9, False), (10, True)]:
        stage.observe_seconds(job, seconds)
        stage.reconcile()
        assert bool(stage.job(job).paused_for) == pausing
    stage.checkpoint(job, 3)
    stage.pause(job)
    paused = get(client, job)
    assert (paused["status"], paused["paused_for"], paused["spent_micros"]) == (
        "paused",
        field.removesuffix("_micros"),
        1000,
    )
    assert client.post(f"/v1/fine_tuning/jobs/{job}/resume").status_code == 402
    client.patch(path, json={field: 2000}).raise_for_status()
    stage.reconcile()
    assert stage.job(job).status == "paused"
    revisions.request_resume(stage.platform, stage.job(job).tenant_id, job, None)
    stage.reconcile()
    spec = stage.workload(job).get("spec").json()
    assert (spec["checkpoint_step"], spec["restarted"]) == (3, False)


def test_a_job_that_waits_is_paused_before_it_costs_anything_and_a_new_month_lifts_a_cap(clock, stage):
    client = stage.tenant()
    first, second = stage.admit(stage.submit(client)), stage.admit(stage.submit(client))
    client.patch("/v1/billing", json={"monthly_cap_micros": 500})
    stage.observe_seconds(first, 5)
    stage.finish(first)
    assert [get(client, job)["status"] for job in (first, second)] == ["succeeded", "paused"]
    assert get(client, second)["spent_micros"] == 0
    clock.now += 3 * 86_400
    revisions.request_resume(stage.platform, stage.job(second).tenant_id, second, None)
    stage.reconcile()
    assert stage.running() == [second]


def test_after_a_crash_the_lost_steps_their_judges_and_the_restart_are_free(stage):
    client = stage.tenant()
    job = stage.admit(stage.submit(client))

    def judge(source):
        with stage.platform.db.write() as session:
            ledger.append(
                session, [ledger.Charge(stage.job(job).tenant_id, "input_tokens", source, 7, 10**6, "m", job_id=job)]
            )

    judge("kept"), stage.observe_seconds(job, 2), stage.checkpoint(job, 1)
    judge("lost"), stage.observe_seconds(job, 50), stage.crash(job)
    assert get(client, job)["spent_micros"] == 200 + 7
    assert stage.workload(job).get("spec").json()["restarted"]


def test_a_cap_stops_a_deployments_replicas_and_an_evaluation(stage, monkeypatch):
    monkeypatch.setattr(pool_reconciler, "SETTLE_SECONDS", 0)
    client = stage.tenant()
    stage.finish(job := stage.admit(stage.submit(client)))
    model, file = stage.job(job).fine_tuned_model, stage.job(job).training_file_id
    stage.deploy(deployment := client.post("/v1/deployments", json={"model": model}).json()["id"])
    contest = {"models": [model], "file": file, "grader": {"type": "length", "max_words": 1}}
    evaluation = client.post("/v1/evaluations", json=contest).json()["id"]
    client.patch("/v1/billing", json={"monthly_cap_micros": 5000})
    stage.change(AttemptRow, stage.attempt(f"dedicated:{deployment}").id, observed_seconds=60)
    stage.reconcile(), stage.reconcile()
    assert not stage.workloads_but_pools()
    assert "monthly cap" in client.get(f"/v1/deployments/{deployment}").json()["waiting_for"]
    assert client.get(f"/v1/evaluations/{evaluation}").json()["error"]["code"] == "monthly_cap_reached"
    client.patch("/v1/billing", json={"monthly_cap_micros": None})
    stage.reconcile()
    assert stage.attempt(f"dedicated:{deployment}")


@pytest.mark.services
def test_a_real_job_checkpoints_at_its_budget_and_goes_on_with_its_estimate_refined(tenant):
    slow = "import time\ndef grade(sample, item):\n    time.sleep(0.01)\n    return len(sample['output_text'])"
    options = {
        "model": tasks.MODEL,
        "data": tasks.rows(8),
        "grader": tasks.python(slow),
        "max_steps": 400,
        "max_grader_workers": 1,  # so that the grader's sleeps add up
        **tasks.QUICK,
    }
    before = tenant.sdk.jobs.estimate(**options)
    assert (before.steps, before.prompt_tokens, tenant.sdk.files.list()) == (400, 23, [])
    job = tenant.sdk.jobs.create(**options)
    job = eventually(lambda: (now := tenant.sdk.jobs.get(job)).step >= 2 and now)
    assert (job.estimate.basis, job.estimate.prompt_tokens, job.estimated_finish > job.created_at) == (
        "this_job",
        23,
        True,
    )
    assert job.estimate.remaining_seconds > (400 - job.step) * 16 * 0.01
    tenant.sdk.jobs.set_budget(job, 100)
    job = tenant.sdk.jobs.wait(job)
    assert (job.paused_for, tenant.sdk.jobs.checkpoints(job)[0].step_number) == ("budget", job.step)
    with pytest.raises(APIError, match=r"used its budget of \$0\.0001"):
        tenant.sdk.jobs.resume(job)
    after = tenant.sdk.jobs.estimate(**options)
    assert (after.basis, after.notes, after.seconds > 400 * 16 * 0.01) == ("earlier_jobs", [], True)
    tenant.sdk.jobs.set_budget(job, None)
    assert tenant.sdk.jobs.resume(job).status in ("queued", "running")
