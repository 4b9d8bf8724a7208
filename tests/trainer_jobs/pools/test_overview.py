"""What the operator sees of training pools and can set, through the admin routes and the metrics."""

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import SecretStr

from tests.support import tasks
from tests.support.queries import counting
from tunery.core.compute.types import Observation
from tunery.core.tables import AttemptRow
from tunery.trainer_jobs.pools import overview

POOLS = "/v1/admin/training_pools"
READY = {"progress": 1, "ports": {"engine": 1, "agent": 1}}


@pytest.fixture
def operator(stage):
    stage.platform.settings.admin_key = SecretStr("operator")
    return stage.client("operator")


def pools(operator):
    return operator.get(POOLS).raise_for_status().json()["data"]


def metrics(operator):
    families = text_string_to_metric_families(operator.get("/metrics").raise_for_status().text)
    samples = [sample for family in families for sample in family.samples if sample.name.startswith("tunery_training_")]
    named = {(each.name.removeprefix("tunery_training_"), *each.labels.values()): each.value for each in samples}
    return {" ".join(name): value for name, value in named.items() if value}


def work(stage, job_id, ready, busy):
    """Report that the job's replica has been ready and busy for these many seconds."""
    replica = stage.replica(job_id)
    stage.change(AttemptRow, replica.id, created_at=replica.created_at - ready)
    beat = READY | {"pool": {"shares": {}, "busy_seconds": busy}}
    stage.as_attempt(replica.id).post("heartbeat", json=beat).raise_for_status()
    stage.change(AttemptRow, replica.id, observed_seconds=ready)


def test_the_list_and_the_metrics_follow_jobs_through_the_queue_and_their_replicas(stage, operator):
    assert (pools(operator), metrics(operator)) == ([], {})
    first, second, alone, waiting = (
        stage.admit(stage.submit(stage.tenant(), **options))
        for options in ({}, {}, {"compute": "dedicated"}, {"base_bits": 4})
    )
    work(stage, first, ready=40, busy=30)
    stage.compute.states[stage.replica(alone).id] = Observation("pending", "a machine with a free GPU", "unschedulable")
    stage.reconcile()

    full, quantised = sorted(pools(operator), key=lambda pool: -pool["base_bits"])
    assert (full["base_model"], full["base_bits"], full["waiting_jobs"]) == (tasks.MODEL, 16, 0)
    assert [tuple(replica.values())[1:] for replica in full["replicas"]] == [
        ("ready", None, True, [first, second], 40, 30, 1, None),
        ("starting", "a machine with a free GPU", False, [alone], 0, 0, 1, None),
    ]
    assert (quantised["replicas"], quantised["waiting_jobs"], stage.job(waiting).status) == ([], 1, "queued")
    totals = {"ready_seconds_total": 40, "busy_seconds_total": 30}
    replicas = {"replicas ready shared": 1, "replicas starting one_job": 1}
    assert metrics(operator) == {"jobs_placed": 3, "jobs_waiting": 1, **replicas, **totals}

    work(stage, alone, ready=9, busy=9)
    shared_id = stage.replica(first).id
    stage.finish(first)
    stage.finish(second)
    stage.reconcile()
    assert shared_id not in str(pools(operator)) and stage.job(waiting).status == "running"
    assert totals.items() <= metrics(operator).items()


def test_a_minimum_starts_a_replica_with_no_job_and_its_failure_is_shown(stage, operator):
    scaled = operator.patch(f"{POOLS}/{tasks.MODEL}", json={"min_replicas": 1, "base_bits": 8}).json()
    assert (scaled["base_bits"], scaled["min_replicas"], scaled["max_replicas"]) == (8, 1, 2)
    stage.reconcile()
    ((replica,),) = (pool["replicas"] for pool in pools(operator))
    assert (replica["status"], replica["jobs"]) == ("starting", [])
    stage.compute.states[replica["id"]] = Observation("exited", "it was killed by signal 9")
    stage.reconcile()
    scaled = operator.patch(f"{POOLS}/{scaled['id']}", json={"min_replicas": 0, "max_replicas": 1}).json()
    assert (scaled["base_bits"], scaled["max_replicas"], scaled["error"]) == (8, 1, "it was killed by signal 9")


def test_a_range_that_cannot_be_set_is_refused_by_its_cause_and_changes_nothing(stage, operator):
    pool = operator.patch(f"{POOLS}/{tasks.MODEL}", json={"max_replicas": 1}).json()
    for target, body, status, cause in [
        ("absent", {}, 404, "neither a base model nor a training pool"),
        (tasks.MODEL, {"base_bits": 5}, 400, "base_bits"),
        (pool["id"], {"base_bits": 4}, 400, "in 16 bits"),
        (tasks.MODEL, {"min_replicas": 2, "max_replicas": 1}, 400, "must not be above"),
        (tasks.MODEL, {"min_replicas": 3, "base_bits": 4}, 400, "TUNERY_MAX_RUNNING_JOBS"),
    ]:
        reply = operator.patch(f"{POOLS}/{target}", json=body)
        assert reply.status_code == status and cause in reply.json()["error"]["message"]
    assert pools(operator) == [pool]
    assert stage.tenant().get(POOLS).status_code == 403


def test_more_pools_and_jobs_take_no_more_queries(stage, operator):
    def queries():
        with stage.platform.db.read() as session, counting(stage.platform.db) as asked:
            overview.describe_all(session, stage.platform.settings)
        return asked.queries

    stage.admit(stage.submit(stage.tenant()))
    few = queries()
    stage.admit(stage.submit(stage.tenant(), base_bits=4))
    assert len(pools(operator)) == 2 and queries() == few
