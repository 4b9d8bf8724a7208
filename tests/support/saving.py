"""Adds a data folder to `tests/saved_data`, with the replies that it must always give."""

import json
import shutil
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import httpx
from alembic.script import ScriptDirectory

from tests.support import tasks, tinker, tiny
from tests.support.furnished import furnish
from tests.support.server import Server, eventually
from tunery.core import database

SAVED = Path(__file__).parents[1] / "saved_data"
ELSEWHERE = "https://outside.example/v1"  # which is never called
# So that nothing expires, however old the folder grows.
SETTINGS = {"secret_key": "s" * 32, "rollout_days": 1e6, "checkpoint_days": 1e6, "allowed_destinations": ELSEWHERE}
# These depend on the date or on what is running.
UNSTEADY = (
    "/v1/billing",
    "/v1/usage",
    "/v1/deployments",
    "/v1/schedules",
    "/v1/models",
    "/v1/traffic",
    "/v1/storage",
    "/v1/sign_in",
    "/v1/admin",
)


def answer(tenant, model):
    """Its log-probabilities, which show an update that is too small to change the text."""
    asked = {"messages": tasks.rows(1)[0]["messages"], "max_tokens": 3, "temperature": 0, "logprobs": True}
    return [
        each.logprob for each in tenant.openai.chat.completions.create(model=model, **asked).choices[0].logprobs.content
    ]


# Without a `path`, this trains a Tinker model for a step and saves it. It then takes a step from the saved state.
TINKER_STEP = """
service = tinker.ServiceClient()
data = [tinker.Datum(tinker.ModelInput.from_ints([1, 2, 3]), {"target_tokens": [2, 3, 4], "weights": [1.0] * 3})]

def step(client):
    client.forward_backward(data, "cross_entropy")
    client.optim_step(tinker.AdamParams(learning_rate=0.01)).result()

if not (path := given.get("path")):
    step(client := service.create_lora_training_client(given["model"], rank=1).result())
    path = client.save_state("kept").result().path
step(client := service.create_training_client_from_state_with_optimizer(path).result())
report(path=path, loss=client.forward(data, "cross_entropy").result().metrics["loss:sum"])
service.close("success").result()
"""


def tinker_step(server, tenant, path=None):
    with tempfile.TemporaryDirectory() as folder:
        return tinker.run_client(server, tenant.key, Path(folder), TINKER_STEP, model=tasks.MODEL, path=path)


def record(server):
    tenant = server.tenant()
    paused = tenant.sdk.jobs.wait(tasks.start(tenant, max_steps=2, review_every=1, lora_rank=1))
    job = tenant.sdk.jobs.wait(tasks.start(tenant, validation=tasks.rows(2), max_steps=2, lora_rank=1))
    saved_by_tinker = tinker_step(server, tenant)
    ids = furnish(tenant, job, ELSEWHERE)
    deployment = tenant.sdk.deployments.wait(ids["deployment_id"])
    tenant.sdk.promotions.wait(ids["promotion_id"])
    eventually(lambda: tenant.http.get(f"/v1/trainer_steps/{ids['step_id']}").json()["status"] != "pending")
    tenant.sdk.jobs.pause(tenant.sdk.trainers.get(ids["trainer_id"]).job_id)
    answers = {model: answer(tenant, model) for model in (tasks.MODEL, ids["name"], deployment.model)}
    routes = httpx.get(f"{server.url}/openapi.json", timeout=120).json()["paths"]
    paths = [path.format(**ids) for path in routes if "get" in routes[path] and not path.startswith(UNSTEADY)]
    paths += [f"/v1/usage?meter=training_seconds&job_id={job.id}"]
    replies = {
        path: reply.text
        for path in paths
        if (reply := tenant.http.get(path)).is_success and "/v1/" in path and "adapters/" not in path
    }
    return {
        "tenant": [tenant.id, tenant.key, tenant.key_id],
        "paused": paused.id,
        "answers": answers,
        "replies": replies,
        "tinker": saved_by_tinker,
    }


if __name__ == "__main__":
    schema = ScriptDirectory(str(Path(database.__file__).with_name("migrations"))).get_current_head()
    with tempfile.TemporaryDirectory() as scratch:
        with Server(folder := Path(scratch) / "data", tiny.build(Path(scratch) / "tiny"), **SETTINGS) as running:
            (folder / "expected.json").write_text(json.dumps(record(running)))
        shutil.rmtree(folder / "workloads")
        with closing(sqlite3.connect(folder / "tunery.db", isolation_level=None)) as db:
            for table, column in [("base_models", "entry"), ("audit_log", "body")]:  # the model itself was copied in
                db.execute(f"UPDATE {table} SET {column} = replace({column}, ?, '/models')", [scratch])
            # Or the next server would bill a replica's last second, which the saved replies do not count.
            db.execute("UPDATE attempts SET observed_seconds = billed_seconds WHERE kind = 'engine'")
            db.execute("VACUUM")
        with tarfile.open(SAVED / f"{schema}.tar.xz", "x:xz") as archive:
            archive.add(folder, ".")
