"""Jobs on a training pool whose replica is two pods, which share a sharded model over gloo."""

import threading
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support import chart, cluster, outside, tasks
from tests.support.chart import query, resumed_from
from tests.support.cluster import kubectl, objects
from tests.support.server import eventually
from tunery.core.compute.kubernetes.manifests import INDEX, WORKLOAD

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]

STEPS = 6
ANSWERS_PER_STEP = tasks.QUICK["batch_size"] * tasks.QUICK["group_size"]
PAIR = {"cpu": "10m", "memory": "2Gi", "disk": "1Gi", "nodes": 2, "samplerGpus": 0, "alwaysShard": True}


class Grader:
    """An HTTP grader that can hold a job in the middle of a step."""

    def __init__(self):
        self.holding = threading.Event()
        self.released = threading.Event()
        self.released.set()
        self._allowed = threading.Semaphore(0)

    def hold_after(self, steps):
        self._allowed = threading.Semaphore(steps * ANSWERS_PER_STEP)
        self.holding.clear()
        self.released.clear()

    def __call__(self, body):
        if not self.released.is_set() and not self._allowed.acquire(blocking=False):
            self.holding.set()
            self.released.wait()
        return 200, {"score": sum(c.isascii() and c.isalpha() for c in body["sample"]["output_text"]) / 8}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        services = []

        def values():
            services.append(stack.enter_context(outside.running(cluster.NODE_IP)))
            settings = {"TUNERY_CHECKPOINT_SECONDS": 0, "TUNERY_ALLOWED_DESTINATIONS": services[0].url}
            return chart.from_this_source() | {
                "api": {"replicas": 1},
                "settings": settings,
                "workloads": {"gatherSeconds": 30},
                "placements": {"pair": PAIR, "scarce": PAIR | {"gpus": 1}},
            }

        with chart.installed(tmp_path_factory.mktemp("site"), values, ["pair", "scarce"]) as site:
            site.grader = services[0].answer = Grader()
            site.grader_url = services[0].url
            yield site


def start(site, model):
    return tasks.start(site.tenant, model=model, grader={"type": "http", "url": site.grader_url}, max_steps=STEPS)


def weights_of(site, job, folder):
    job = site.tenant.sdk.jobs.wait(job, timeout=900)
    assert [data["step"] for data in site.tenant.metrics(job)] == list(range(1, STEPS + 1))
    return load_file(site.tenant.sdk.adapters.download(job.fine_tuned_model, folder) / "adapter_model.safetensors")


@pytest.fixture(scope="module")
def one_rank(site, tmp_path_factory):
    return weights_of(site, start(site, tasks.MODEL), tmp_path_factory.mktemp("one") / "adapter")


def assert_same_within_rounding(weights, expected):
    """Compare the matrices that start at zero, since all that they hold was learned."""
    learned = [name for name in expected if "lora_B" in name]
    ours, theirs = (np.concatenate([each[name].ravel() for name in learned]) for each in (weights, expected))
    assert np.linalg.norm(ours - theirs) < 1e-3 * np.linalg.norm(theirs)


def replica_of(site, job):
    statement = f"SELECT replica_id FROM attempts WHERE kind = 'train' AND owner_id = '{job.id}' ORDER BY number"
    return eventually(lambda: query(site, statement), 300)[-1][0]


def column(site, replica_id, name):
    return query(site, f"SELECT {name} FROM attempts WHERE id = '{replica_id}'")[0][0]


def pod_of(replica_id, node):
    (pod,) = objects("pods", f"{WORKLOAD}={replica_id},{INDEX}={node}")
    return pod


def test_two_pods_learn_what_one_rank_does(site, one_rank, tmp_path):
    job = start(site, "test/pair")
    assert_same_within_rounding(weights_of(site, job, tmp_path / "adapter"), one_rank)
    replica_id = replica_of(site, job)
    layout = column(site, replica_id, "layout")
    assert (layout["nodes"], layout["learner_ranks"], layout["ranks_per_copy"]) == (2, 2, 2)
    assert column(site, replica_id, "host") == pod_of(replica_id, 0)["status"]["podIP"]
    assert not resumed_from(site.tenant, job)


def delete(replica_id, node):
    kubectl("delete", "pod", pod_of(replica_id, node)["metadata"]["name"], "--grace-period=1", "--wait=false")


@contextmanager
def held_in_step_four(site):
    """Start a job on two pods, and yield it and its replica's id. The job goes on once the block ends."""
    site.grader.hold_after(3)
    try:
        job = start(site, "test/pair")
        assert site.grader.holding.wait(900)
        eventually(lambda: site.tenant.sdk.jobs.checkpoints(job), 300)
        yield job, replica_of(site, job)
    finally:
        site.grader.released.set()


@pytest.mark.parametrize(
    ("fault", "node", "endings"),
    [
        # The job may leave within the pod's second of grace. The replica is then stopped before the pod is lost.
        (delete, "1", [("interrupted", "the cluster took its machine back"), ("stopped", "")]),
        (chart.kill, "1", [("crashed", "it was killed")]),
        (chart.kill, "0", [("crashed", "it was killed")]),
    ],
)
def test_a_pod_lost_in_mid_step_restarts_its_group_from_the_checkpoint(site, one_rank, tmp_path, fault, node, endings):
    with held_in_step_four(site) as (job, replica_id):
        fault(replica_id, node)
        ending = eventually(lambda: column(site, replica_id, "ending"), 300)
        assert (ending["reason"], ending["detail"]) in endings
    assert_same_within_rounding(weights_of(site, job, tmp_path / "adapter"), one_rank)
    (step,) = resumed_from(site.tenant, job)
    assert 1 <= step <= 3
    eventually(lambda: not objects("pods,networkpolicies", f"{WORKLOAD}={replica_id}"), 300)


def test_an_evicted_follower_stays_until_the_job_has_saved_and_left(site, one_rank, tmp_path):
    with held_in_step_four(site) as (job, replica_id):
        cluster.evict(pod_of(replica_id, 1))
        assert eventually(lambda: column(site, replica_id, "end_reason"), 300) == "stopped"
    assert_same_within_rounding(weights_of(site, job, tmp_path / "adapter"), one_rank)
    assert resumed_from(site.tenant, job) == [3]


def test_a_group_that_cannot_be_placed_whole_runs_nothing_and_frees_its_gpu(site, one_rank, tmp_path):
    job = start(site, "test/scarce")
    replica_id = replica_of(site, job)
    selector = f"{WORKLOAD}={replica_id}"
    eventually(lambda: any(pod["spec"].get("nodeName") for pod in objects("pods", selector)), 600)
    eventually(lambda: not objects("pods", selector), 600)
    assert column(site, replica_id, "heartbeat_at") is None
    waiting = site.tenant.sdk.jobs.get(job)
    assert (waiting.status, waiting.waiting_for) == ("queued", "a machine with a free GPU")

    cluster.set_gpus(2)
    assert_same_within_rounding(weights_of(site, job, tmp_path / "adapter"), one_rank)
    assert replica_of(site, job) == replica_id
