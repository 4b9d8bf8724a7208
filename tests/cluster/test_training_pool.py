"""Two tenants' jobs on one training pool's pod in a real cluster, whose node has one GPU."""

import pytest

from tests.support import chart, cluster, tasks
from tests.support.chart import kill, query, resumed_from
from tests.support.cluster import objects
from tests.support.server import eventually
from tunery.core.compute.kubernetes.manifests import LEARNER_PORT

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

STEPS = 20
# Slow enough that both faults land in mid-job.
GRADER = """
import time
def grade(sample, item):
    time.sleep(0.1)
    return sum(c.isascii() and c.isalpha() for c in sample["output_text"]) / 8
"""


def values():
    return chart.from_this_source() | {
        "api": {"replicas": 1},
        "settings": {"TUNERY_CHECKPOINT_SECONDS": 3600, "TUNERY_MAX_RETRIES": 0},
        "placements": {"cpu": {"training": {"gpus": 1}}},
    }


def steps(site):
    rows = query(site, "SELECT step, error FROM jobs ORDER BY created_at")
    assert not any(error for _, error in rows), rows
    return [step for step, _ in rows]


def shared_pod(site, jobs, other_than=None):
    """Wait until both jobs have taken more steps on one ready replica, and return its id and pod."""

    def replica_with_both():
        steps(site)
        replicas = [replica for pool in site.operator.training_pools.list() for replica in pool.replicas]
        ready = [replica for replica in replicas if replica.status == "ready" and replica.id != other_than]
        return next((replica for replica in ready if set(replica.jobs) == {job.id for job in jobs}), None)

    replica = eventually(replica_with_both, 600, "a replica with both jobs")
    before = steps(site)
    eventually(lambda: all(now >= then + 2 for now, then in zip(steps(site), before, strict=True)), 300, "more steps")
    (pod,) = objects("pods", f"tunery/workload={replica.id}")
    return replica.id, pod


def test_two_tenants_jobs_share_a_pod_and_outlive_its_eviction_and_its_death(tmp_path):
    with chart.installed(tmp_path, values) as site:
        tenants = [site.tenant, chart.new_tenant(site.operator, "other")]
        jobs = [tasks.start(tenant, GRADER, max_steps=STEPS, max_grader_workers=1) for tenant in tenants]
        replica_id, pod = shared_pod(site, jobs)
        pods = [pod, *objects("pods", "tunery/kind=train")]
        gpus = [each["spec"]["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") for each in pods]
        assert gpus == ["1", None, None]
        assert query(site, "SELECT engine_port FROM attempts WHERE kind = 'learner'") == [(LEARNER_PORT,)]

        evicted_after = steps(site)
        cluster.evict(pod)
        replica_id, _ = shared_pod(site, jobs, other_than=replica_id)
        kill(replica_id)

        for tenant, job, step in zip(tenants, jobs, evicted_after, strict=True):
            assert tenant.sdk.jobs.wait(job, timeout=900).status == "succeeded"
            assert [data["step"] for data in tenant.metrics(job)] == list(range(1, STEPS + 1))
            after_eviction, after_death = resumed_from(tenant, job)
            assert step <= after_eviction <= after_death < STEPS
        replicas = query(site, "SELECT end_reason, busy_seconds FROM attempts WHERE kind = 'learner' ORDER BY number")
        assert [reason for reason, _ in replicas[1:]] == ["crashed", None]
        assert 0 < sum(tenant.used("training_seconds") for tenant in tenants) <= sum(busy for _, busy in replicas)


def small_disk_values():
    return chart.from_this_source() | {
        "api": {"replicas": 1},
        "settings": {"TUNERY_MAX_JOBS_PER_REPLICA": 32, "TUNERY_MAX_RETRIES": 0},
        "placements": {"cpu": {"disk": "50Mi"}},
    }


def test_a_job_that_could_fill_a_shared_pods_disk_gets_a_pod_of_its_own(tmp_path):
    with chart.installed(tmp_path, small_disk_values) as site:
        tenants = [site.tenant, chart.new_tenant(site.operator, "other")]
        jobs = [tasks.start(tenant, max_steps=2, lora_rank=rank) for tenant, rank in zip(tenants, (4, 64), strict=True)]
        for tenant, job in zip(tenants, jobs, strict=True):
            assert tenant.sdk.jobs.wait(job, timeout=900).status == "succeeded"
        sole_jobs = query(site, "SELECT sole_job_id FROM attempts WHERE kind = 'learner' ORDER BY number")
        assert sole_jobs == [(None,), (jobs[1].id,)]
        assert any("memory or disk" in event.message for event in tenants[1].sdk.jobs.events(jobs[1]))
