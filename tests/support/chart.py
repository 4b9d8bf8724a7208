"""The chart, installed in a real cluster beside PostgreSQL and S3, with one model and one tenant."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import openai
import psutil
import psycopg
import yaml

from tests.support import cluster, postgres, s3, tiny
from tests.support.cluster import kubectl, objects
from tests.support.server import ADMIN_KEY, Tenant
from tunery import Tunery
from tunery.schemas.attempts import NODE_VARIABLE, URL_VARIABLE

CHART = cluster.ROOT / "infra/helm/tunery"
API = "198.51.100.50"
PATIENCE = 1200  # seconds for vLLM to start, on cores that the cluster shares with other tests
SERVERS = "app.kubernetes.io/component in (api, gateway)"
_SMALL = {"requests": {"cpu": "10m", "memory": "64Mi"}}


@contextmanager
def installed(folder, own_values, placements=()):
    """`own_values` is called once the cluster runs, and gives the values that differ from test to test.

    The model is added again for each of `placements`, as `test/NAME`.
    """
    entry = tiny.build(folder / "model", head_size=32)
    with (
        cluster.joined(folder) as address,
        postgres.server(address) as database,
        s3.server(folder / "s3", address) as store,
    ):
        url = database.new_database()
        secrets = s3.KEYS | {"TUNERY_DATABASE_URL": url, "TUNERY_ADMIN_KEY": ADMIN_KEY, "TUNERY_SECRET_KEY": "s" * 32}
        kubectl("create", "secret", "generic", "tunery", *(f"--from-literal={k}={v}" for k, v in secrets.items()))
        (folder / "common.json").write_text(json.dumps(_common_values(store)))
        (folder / "own.json").write_text(json.dumps(own_values()))
        values = [f"--values={folder / name}" for name in ("common.json", "own.json")]
        try:
            install = ["helm", "install", "tunery", CHART, "--namespace", cluster.NAMESPACE, *values]
            subprocess.run([*install, "--wait", "--timeout=4m"], check=True)
            for path in (folder / "model").iterdir():
                store.client.upload_file(str(path), "tunery", f"tiny/{path.name}")
            operator = Tunery(base_url=f"http://{API}:8000", api_key=ADMIN_KEY)
            fields = entry.model_dump(include={"id", "context_length", "learning_rate", "prices"})
            operator.models.add("s3://tunery/tiny", **fields, skip_trial=True)
            for name in placements:
                operator.models.add(
                    "s3://tunery/tiny", **fields | {"id": f"test/{name}"}, placement=name, skip_trial=True
                )
            tenant = new_tenant(operator, "acme")
            yield SimpleNamespace(
                operator=operator, tenant=tenant, database=database, store=store, url=url, models=folder / "models"
            )
        finally:
            print(kubectl("get", "pods,jobs,deployments"), logs(SERVERS, 20), logs("tunery/kind", 20))


def template(*settings):
    """Run `helm template` with the required values, and these others."""
    given = ",".join(["images.server=a,images.workload=b,existingSecret=c,blobs.url=s3://d", *settings])
    command = [cluster.HELM, "template", "tunery", CHART, "--namespace", cluster.NAMESPACE, "--set", given]
    return subprocess.run(command, capture_output=True, text=True)


def rendered(*settings):
    done = template(*settings)
    assert done.returncode == 0, done.stderr
    return [each for each in yaml.safe_load_all(done.stdout) if each]


def from_this_source(*more_paths):
    """The values by which every pod runs this Python and this source, in place of built images."""
    volumes, mounts = cluster.python_volumes(*more_paths)
    images = {"server": cluster.IMAGE, "workload": cluster.IMAGE, "python": sys.executable}
    return {"images": images, "extraVolumes": volumes, "extraVolumeMounts": mounts}


def logs(selector, lines=-1):
    command = ["kubectl", "--namespace", cluster.NAMESPACE, "logs", f"--selector={selector}", f"--tail={lines}"]
    return subprocess.run(command, capture_output=True, text=True).stdout


def query(site, statement):
    with psycopg.connect(site.url) as connection:
        return connection.execute(statement).fetchall()


def resumed_from(tenant, job):
    """Return the step from which a job resumed after each of its interruptions."""
    said = "\n".join(event.message for event in tenant.sdk.jobs.events(job))
    return [int(step) for step in re.findall(r"It will resume from step (\d+)", said)]


def kill(replica_id, node="0"):
    """Kill the processes of one of a replica's pods, which run under this test's cluster, with no warning."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            variables = process.environ()
            if replica_id in variables.get(URL_VARIABLE, "") and variables.get(NODE_VARIABLE, "0") == node:
                process.kill()


def _common_values(store):
    return {
        "images": {"pullPolicy": "Never"},
        "existingSecret": "tunery",
        "blobs": {"url": store.new_url(), "endpoint": store.variables["AWS_ENDPOINT_URL_S3"]},
        "api": {"clusterIP": API, "resources": _SMALL},
        "gateway": {"replicas": 1, "resources": _SMALL},
        "modelCache": {"existingClaim": "models"},
        "placements": {
            "cpu": {"cpu": "10m", "memory": "2Gi", "disk": "1Gi"},
            "utility": {"cpu": "10m", "memory": "2Gi", "disk": "1Gi", "training": {"cpu": "10m", "disk": "1Gi"}},
        },
    }


def new_tenant(operator, name):
    made = operator.tenants.create(name)
    public = f"http://{API}:8080"
    (gateway,) = objects("services", "app.kubernetes.io/component=gateway")
    stock = openai.OpenAI(base_url=f"http://{gateway['spec']['clusterIP']}:8080/v1", api_key=made.api_key)
    http = httpx.Client(base_url=public, headers={"Authorization": f"Bearer {made.api_key}"})
    sdk = Tunery(base_url=public, api_key=made.api_key, timeout=PATIENCE)
    return Tenant(made.id, made.api_key, made.api_key_id, sdk, stock.with_options(timeout=PATIENCE), http)
