"""The chart in a real cluster with vLLM, through evictions, lost pods and outages of PostgreSQL and S3."""

import json
import re
import sys
import time
from contextlib import suppress
from itertools import accumulate

import httpx
import psutil
import psycopg
import pytest

from tests.support import chart, cluster, tasks, tiny
from tests.support.asking import ask, logprobs, near
from tests.support.chart import API, PATIENCE, SERVERS, logs
from tests.support.cluster import kubectl, objects
from tests.support.server import ADMIN_KEY, eventually
from tunery import APIError

pytestmark = [pytest.mark.services, pytest.mark.long, pytest.mark.timeout(1800)]

VLLM = cluster.HELM.parents[2] / "vllm-0.32.0"
# Slow enough that faults land in mid-job. It fails if the sandbox does not hold in the pod.
GRADER = """
import time
def grade(sample, item):
    time.sleep(0.04)
    try:
        open("/proc/1/environ")
    except PermissionError:
        return sum(c.isascii() and c.isalpha() for c in sample["output_text"]) / 8
    raise SystemError("the grader can read its pod's environment")
"""


def values():
    return chart.from_this_source(VLLM, (VLLM / "bin/python").resolve().parents[1]) | {
        "cpuEngine": "vllm",
        "settings": {
            "TUNERY_VLLM_COMMAND": str(VLLM / "bin/vllm"),
            "TUNERY_CHECKPOINT_SECONDS": 3600,
            "TUNERY_MAX_RETRIES": 0,
            "TUNERY_COLD_START_SECONDS": PATIENCE,
        },
        "placements": {"gpu": None, "cpu": {"memory": "5Gi", "training": {"gpus": 1, "memory": "2Gi"}}},
        "workloads": {
            "graceSeconds": 600,  # an answer is slow while three pods start on the same cores
            "env": [
                {"name": "VLLM_CPU_KVCACHE_SPACE", "value": "1"},
                {"name": "VLLM_CPU_NUM_OF_RESERVED_CPU", "value": "0"},
                {"name": "PATH", "value": f"{VLLM}/bin:/usr/bin:/bin"},
            ],
        },
        "ingress": {"enabled": True, "host": "tunery.test", "tlsSecret": "tls"},
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with chart.installed(tmp_path_factory.mktemp("cluster"), values) as site:
        yield site


def query(site, statement):
    with psycopg.connect(site.url) as connection:
        return connection.execute(statement).fetchall()


def step_of(site):
    ((step, error),) = query(site, "SELECT step, error FROM jobs")
    assert not error, error
    return step


def moves_on(site, steps=2):
    wanted = step_of(site) + steps
    eventually(lambda: step_of(site) >= wanted, 180, f"step {wanted}")


@pytest.fixture(scope="module")
def job(site):
    """Its runner is evicted. It loses its database, blob store and both reconcilers, with no retry to spare."""
    job = tasks.start(site.tenant, GRADER, max_steps=40, eval_interval=8, batch_size=4, max_grader_workers=1)
    moves_on(site)
    (site.pod,) = objects("pods", "tunery/kind=train")
    (site.learner,) = objects("pods", "tunery/kind=learner")
    site.writable = [writable_caches(pod) for pod in (site.pod, site.learner)]
    site.evicted_after = step_of(site)
    cluster.evict(site.pod)
    eventually(lambda: query(site, "SELECT count(*) FROM attempts WHERE kind = 'train'") == [(2,)], 120)
    moves_on(site)

    site.store.stop()
    eventually(lambda: step_of(site) % 8 == 0)
    time.sleep(12)
    site.store.start()
    moves_on(site)

    site.database.stop()
    time.sleep(3)
    site.database.start()
    moves_on(site)

    with psycopg.connect(site.url) as connection:  # no step can end while the row is locked
        eventually(
            lambda: (
                connection.rollback()
                or connection.execute("SELECT 1 FROM jobs WHERE lease_token IS NOT NULL FOR UPDATE").fetchall()
            ),
            120,
        )
        for process in api_processes():
            process.kill()
    eventually(lambda: query(site, "SELECT finished_at FROM jobs") != [(None,)], 300)
    kubectl("rollout", "status", "deployment/tunery-api")
    return site.tenant.sdk.jobs.wait(job)


def writable_caches(pod):
    script = "for d in /compiled /models; do touch $d/a && echo $d; done; :"
    return kubectl("exec", pod["metadata"]["name"], "--", "sh", "-c", script).split()


def api_processes():
    def is_api(process):
        with suppress(psutil.Error):
            found = process.environ()
            return found.get("TUNERY_RECONCILE") == "true" and found.get("TUNERY_INTERNAL_URL") == f"http://{API}:8000"

    return [process for process in psutil.Process().children(recursive=True) if is_api(process)]


def test_in_the_cluster_a_job_trains_in_restricted_pods_with_no_credentials_and_only_its_pool_has_a_gpu(site, job):
    for pod, gpus in [(site.pod, None), (site.learner, "1")]:
        spec = pod["spec"]
        assert spec["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") == gpus
        assert (spec["automountServiceAccountToken"], pod["metadata"]["ownerReferences"][0]["kind"]) == (False, "Job")
        assert not any(secret in json.dumps(spec) for secret in (ADMIN_KEY, "postgresql", "test-secret", "secretRef"))
    assert site.writable == [[], ["/compiled"]] and (site.models / "compiled/shared/a").exists()
    metrics = site.tenant.metrics(job)
    assert metrics[-1]["train_mean_reward"] > metrics[0]["train_mean_reward"] + 0.2
    assert not any(data["train_grader_errors"] for data in metrics)
    eventually(lambda: not objects("jobs,pods", "tunery/kind in (admit, train)"))


def test_in_the_cluster_eviction_and_outages_of_postgres_s3_and_reconcilers_lose_no_step_and_bill_once(site, job):
    assert [data["step"] for data in site.tenant.metrics(job)] == list(range(1, 41))
    attempts = query(
        site,
        "SELECT id, end_reason, billed_seconds, "
        "ended_at - created_at FROM attempts WHERE kind = 'train' ORDER BY number",
    )
    assert [reason for _, reason, *_ in attempts] == ["interrupted", "finished"]
    said = "\n".join(event.message for event in site.tenant.sdk.jobs.events(job))
    resumed = int(re.search(r"took its machine back. It will resume from step (\d+)", said)[1])
    assert site.evicted_after <= resumed < 8
    for attempt_id, _, billed, _ in attempts:  # each charge starts where the last one ended
        charges = query(
            site, f"SELECT source_key, quantity FROM ledger WHERE source_key LIKE '{attempt_id}:%' ORDER BY created_at"
        )
        assert [*(int(key.partition(":")[2]) for key, _ in charges), billed] == [0, *accumulate(n for _, n in charges)]
    assert site.tenant.used("training_seconds") == sum(billed for *_, billed, _ in attempts)
    assert attempts[1][2] < attempts[1][3] - 15


def test_in_the_cluster_an_adapter_and_its_merge_are_served_by_vllm_through_lost_pods(site, job):
    tenant, model, used = site.tenant, job.fine_tuned_model, []
    deployment = tenant.sdk.deployments.create(model)
    expected = logprobs(tenant, model)
    assert expected != near(logprobs(tenant, tasks.MODEL))
    assert logprobs(tenant, tenant.sdk.deployments.wait(deployment, timeout=PATIENCE).model) == near(expected)
    assert len(objects("deployments", "tunery/kind=engine")) == 2
    tenant.sdk.deployments.delete(deployment)

    before, (replica,) = (
        tenant.used("output_tokens"),
        next(p for p in site.operator.pools.list() if not p.deployment_id).replicas,
    )
    options = {
        "max_completion_tokens": 150,
        "n": 4,
        "temperature": 1,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    next(stream := ask(tenant, model, **options))
    kubectl("delete", "pods", "--selector", f"tunery/workload={replica.id}", "--wait=false")
    kubectl("delete", "pods", "--selector", "app.kubernetes.io/component=gateway", "--wait=false")
    used.append(list(stream)[-1].usage.completion_tokens)
    eventually(lambda: replica.id not in [each["metadata"]["name"] for each in objects("deployments")], 120)
    reply = tenant.sdk.chat(
        model,
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
        temperature=0,
        max_tokens=10,
        logprobs=True,
    )
    assert [entry["logprob"] for entry in reply.choices[0].logprobs["content"]] == near(expected)
    assert tenant.used("output_tokens") == before + sum(used) + reply.usage.completion_tokens


def test_in_the_cluster_the_public_port_has_no_admin_and_the_doctor_is_content(site):
    admin = {"Authorization": f"Bearer {ADMIN_KEY}", "Tunery-Tenant": "acme"}
    for path, status in [
        ("/v1/admin/tenants", 404),
        ("/metrics", 404),
        ("/internal/attempts/a/spec", 404),
        ("/v1/files", 401),
    ]:
        assert httpx.get(f"http://{API}:8080{path}", headers=admin).status_code == status
    assert "tunery_database_up 1" in httpx.get(f"http://{API}:8000/metrics", headers=admin).text
    assert "FAILED" not in kubectl("exec", "deploy/tunery-api", "--", sys.executable, "-m", "tunery", "doctor")
    assert all(json.loads(line)["level"] for line in logs(SERVERS).splitlines())
    assert ADMIN_KEY not in logs(SERVERS) and site.tenant.key not in logs(SERVERS)
    rights = kubectl("auth", "can-i", "--list", f"--as=system:serviceaccount:{cluster.NAMESPACE}:tunery-api")
    assert "jobs.batch" in rights and "secrets" not in rights


def test_in_the_cluster_an_orphan_is_collected_and_a_deleted_tenant_leaves_only_its_ledger(site, job):
    labels = {"tunery/installation": "tunery", "tunery/workload": "train-orphan"}
    pod = {
        "restartPolicy": "Never",
        "containers": site.pod["spec"]["containers"],
        "volumes": site.pod["spec"]["volumes"],
    }
    spec = {"suspend": True, "template": {"spec": pod}}
    kubectl(
        "apply",
        "--filename=-",
        given={
            "apiVersion": "batch/v1",
            "kind": "Job",
            "metadata": {"name": "train-orphan", "labels": labels},
            "spec": spec,
        },
    )
    charges = query(site, "SELECT count(*) FROM ledger WHERE meter <> 'dedicated_seconds'")
    (site.models / "compiled" / site.tenant.id).mkdir(exist_ok=True)  # as a dedicated replica with a GPU would
    site.operator.tenants.delete("acme")
    eventually(lambda: not objects("jobs", "tunery/kind!=learner"), 120)  # the shared training pool is no tenant's
    eventually(lambda: query(site, "SELECT purged_at FROM tenants") != [(None,)], 120)
    assert not (site.models / "compiled" / site.tenant.id).exists()
    assert not [
        each for each in site.store.client.list_objects_v2(Bucket="tunery")["Contents"] if "/tenants/" in each["Key"]
    ]
    assert query(site, "SELECT count(*) FROM ledger WHERE meter <> 'dedicated_seconds'") == charges


def test_in_the_cluster_a_model_is_tried_in_a_pod_that_asks_vllm_and_is_removed(site, tmp_path):
    def add(model_type):
        folder = tmp_path / model_type
        tiny.build(folder, model_type)
        for path in folder.iterdir():
            site.store.client.upload_file(str(path), "tunery", f"{model_type}/{path.name}")
        return site.operator.models.add(f"s3://tunery/{model_type}", id=model_type)

    assert add("granite").warnings == ["granite is not a listed family, so Tunery is not tested with it."]
    with pytest.raises(APIError, match=r"vLLM: .* cannot apply adapters to StableLmForCausalLM"):
        add("stablelm")
    eventually(lambda: not objects("jobs,pods", "tunery/kind=trial"))
    assert not list((site.models / "copies").glob("partial-*"))
