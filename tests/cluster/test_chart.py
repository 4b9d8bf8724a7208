"""The chart in a real cluster, with PostgreSQL, S3 and vLLM, under its own RBAC and the `restricted` standard."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from itertools import accumulate
from types import SimpleNamespace

import httpx
import openai
import psutil
import psycopg
import pytest

from tests.support import cluster, postgres, s3, tasks, tiny
from tests.support.asking import ask, logprobs, near
from tests.support.cluster import kubectl, objects
from tests.support.server import ADMIN_KEY, Tenant, eventually
from tunery import Tunery

pytestmark = [pytest.mark.services, pytest.mark.timeout(1800)]

CHART = cluster.ROOT / "infra/helm/tunery"
API = "198.51.100.50"
VLLM = cluster.HELM.parents[2] / "vllm-0.32.0"
PATIENCE = 1200  # seconds for vLLM to start, on cores that the cluster shares with other tests
SMALL = {"requests": {"cpu": "10m", "memory": "64Mi"}}
SERVERS = "app.kubernetes.io/component in (api, gateway)"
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


def values(store, volumes, mounts):
    return {
        "images": {"server": cluster.IMAGE, "workload": cluster.IMAGE, "python": sys.executable, "pullPolicy": "Never"},
        "existingSecret": "tunery",
        "blobs": {"url": store.new_url(), "endpoint": store.variables["AWS_ENDPOINT_URL_S3"]},
        "settings": {
            "TUNERY_VLLM_COMMAND": str(VLLM / "bin/vllm"),
            "TUNERY_CHECKPOINT_SECONDS": 3600,
            "TUNERY_MAX_RETRIES": 0,
            "TUNERY_COLD_START_SECONDS": PATIENCE,
        },
        "api": {"clusterIP": API, "resources": SMALL},
        "gateway": {"replicas": 1, "resources": SMALL},
        "modelCache": {"existingClaim": "models"},
        "placements": {
            "gpu": None,
            "cpu": {"cpu": "10m", "memory": "5Gi", "disk": "1Gi", "training": {"gpus": 1, "memory": "2Gi"}},
            "utility": {"cpu": "10m", "memory": "2Gi", "disk": "1Gi"},
        },
        "workloads": {
            "graceSeconds": 600,  # an answer is slow while three pods start on the same cores
            "env": [
                {"name": "VLLM_CPU_KVCACHE_SPACE", "value": "1"},
                {"name": "VLLM_CPU_NUM_OF_RESERVED_CPU", "value": "0"},
                {"name": "PATH", "value": f"{VLLM}/bin:/usr/bin:/bin"},
            ],
        },
        "extraVolumes": volumes,
        "extraVolumeMounts": mounts,
        "ingress": {"enabled": True, "host": "tunery.test", "tlsSecret": "tls"},
    }


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    entry = tiny.build(folder / "model", head_size=32)
    with (
        cluster.joined(folder) as address,
        postgres.server(address) as database,
        s3.server(folder / "s3", address) as store,
    ):
        secrets = {
            **s3.KEYS,
            "TUNERY_DATABASE_URL": database.new_database(),
            "TUNERY_ADMIN_KEY": ADMIN_KEY,
            "TUNERY_SECRET_KEY": "s" * 32,
        }
        kubectl(
            "create",
            "secret",
            "generic",
            "tunery",
            *(f"--from-literal={name}={value}" for name, value in secrets.items()),
        )
        volumes = cluster.python_volumes(VLLM, (VLLM / "bin/python").resolve().parents[1])
        (folder / "values.json").write_text(json.dumps(values(store, *volumes)))
        install = [
            "helm",
            "install",
            "tunery",
            CHART,
            "--namespace",
            cluster.NAMESPACE,
            "--values",
            folder / "values.json",
        ]
        try:
            subprocess.run([*install, "--wait", "--timeout=4m"], check=True)
            for path in (folder / "model").iterdir():
                store.client.upload_file(str(path), "tunery", f"tiny/{path.name}")
            operator = Tunery(base_url=f"http://{API}:8000", api_key=ADMIN_KEY)
            operator.models.add(
                "s3://tunery/tiny", **entry.model_dump(include={"id", "context_length", "learning_rate", "prices"})
            )
            made, public = operator.tenants.create("acme"), f"http://{API}:8080"
            (gateway,) = objects("services", "app.kubernetes.io/component=gateway")
            stock = openai.OpenAI(base_url=f"http://{gateway['spec']['clusterIP']}:8080/v1", api_key=made.api_key)
            stock = stock.with_options(timeout=PATIENCE)
            http = httpx.Client(base_url=public, headers={"Authorization": f"Bearer {made.api_key}"})
            sdk = Tunery(base_url=public, api_key=made.api_key, timeout=PATIENCE)
            tenant = Tenant(made.id, made.api_key, made.api_key_id, sdk, stock, http)
            yield SimpleNamespace(
                operator=operator, tenant=tenant, database=database, store=store, url=secrets["TUNERY_DATABASE_URL"]
            )
        finally:
            print(kubectl("get", "pods,jobs,deployments"), logs(SERVERS, 20), logs("tunery/kind", 20))


def logs(selector, lines=-1):
    command = ["kubectl", "--namespace", cluster.NAMESPACE, "logs", f"--selector={selector}", f"--tail={lines}"]
    return subprocess.run(command, capture_output=True, text=True).stdout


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
    """It is evicted, and loses its database, its blob store and both its reconcilers, with no retry to spare."""
    job = tasks.start(site.tenant, GRADER, max_steps=40, eval_interval=8, batch_size=4)
    moves_on(site)
    (site.pod,) = objects("pods", "tunery/kind=train")
    name, site.evicted_after = site.pod["metadata"]["name"], step_of(site)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
    kubectl(
        "create",
        "--raw",
        f"/api/v1/namespaces/{cluster.NAMESPACE}/pods/{name}/eviction",
        "--filename=-",
        given=eviction,
    )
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


def api_processes():
    def is_api(process):
        with suppress(psutil.Error):
            found = process.environ()
            return found.get("TUNERY_RECONCILE") == "true" and found.get("TUNERY_INTERNAL_URL") == f"http://{API}:8000"

    return [process for process in psutil.Process().children(recursive=True) if is_api(process)]


def test_in_the_cluster_a_job_trains_in_a_restricted_pod_with_a_gpu_and_no_credentials(site, job):
    spec = site.pod["spec"]
    assert spec["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"
    assert (spec["automountServiceAccountToken"], site.pod["metadata"]["ownerReferences"][0]["kind"]) == (False, "Job")
    assert not any(secret in json.dumps(spec) for secret in (ADMIN_KEY, "postgresql", "test-secret", "secretRef"))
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
    site.operator.tenants.delete("acme")
    eventually(lambda: not objects("jobs") and query(site, "SELECT purged_at FROM tenants") != [(None,)], 120)
    assert not [
        each for each in site.store.client.list_objects_v2(Bucket="tunery")["Contents"] if "/tenants/" in each["Key"]
    ]
    assert query(site, "SELECT count(*) FROM ledger WHERE meter <> 'dedicated_seconds'") == charges


@pytest.mark.parametrize(
    "setting",
    ["existingSecret=", "blobs.url=file:///a", "api.replica=2", "settings.TUNERY_ADMIN_KEY=a", "ingress.enabled=true"],
)
def test_the_cluster_charts_schema_refuses(setting):
    given = "images.server=a,images.workload=b,existingSecret=c,blobs.url=s3://d"
    template = [cluster.HELM, "template", CHART, "--set", given]
    assert subprocess.run(template, capture_output=True).returncode == 0
    assert "schema" in subprocess.run([*template, "--set", setting], capture_output=True, text=True).stderr
