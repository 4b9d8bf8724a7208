"""Stores things for a tenant on a stage, and reads what they count for."""

from sqlalchemy import func, select
from sqlmodel import SQLModel

from tests.support import tasks
from tests.support.furnished import SHORT
from tunery.accounts.callers import authenticate
from tunery.accounts.tables import TenantRow
from tunery.core.ids import digest
from tunery.serving.deployments.tables import DeploymentRow

KB = 1000


def caller_of(stage, client):
    return authenticate(stage.platform, digest(client.headers["Authorization"].split()[1]))


def set_quota(stage, client, size):
    stage.change(TenantRow, caller_of(stage, client).tenant_id, storage_quota_bytes=size)


def upload(client, size):
    return client.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": b"x" * size})


def used(client):
    return {line["kind"]: line["bytes"] for line in client.get("/v1/storage").json()["kinds"] if line["bytes"]}


def refusal(reply):
    assert (reply.status_code, reply.json()["error"]["code"]) == (413, "storage_quota_reached"), reply.text
    return reply.json()["error"]["message"]


def row_counts(stage, *names):
    with stage.platform.db.read() as session:
        return [session.scalar(select(func.count()).select_from(SQLModel.metadata.tables[name])) for name in names]


def evaluate(stage, client, file_id):
    body = {"models": [tasks.MODEL], "file": file_id, "grader": SHORT}
    evaluation = client.post("/v1/evaluations", json=body).raise_for_status().json()["id"]
    stage.reconcile()
    outcome = {"answer": "a" * 20 * KB, "score": 1, "seconds": 1, "input_tokens": 1, "output_tokens": 1}
    report = {"number": 1, "total": 2, "line": 1, "prompt": "p", "outcomes": [outcome]}
    stage.workload(evaluation).post("answers", json=report).raise_for_status()
    return evaluation


def delete_deployment(stage, client, deployment_id):
    """Delete a deployment, and stop its replica without the wait for answers in progress."""
    client.delete(f"/v1/deployments/{deployment_id}").raise_for_status()
    stage.change(DeploymentRow, deployment_id, deleted_at=1)
    for _ in range(3):
        stage.reconcile()
