"""A deployment's state says what it is doing now, whereas its status stays `ready`."""

import time

import pytest

from tunery.accounts.tables import TenantRow
from tunery.core.tables import AttemptRow
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.pools.tables import MAX_FAILURES, PoolRow

pytestmark = [pytest.mark.services, pytest.mark.long_on("postgres")]


def test_a_deployment_that_cannot_answer_does_not_read_ready(stage):
    client = stage.tenant()
    stage.finish(job := stage.admit(stage.submit(client)))
    tenant_id = stage.job(job).tenant_id
    deployment = client.post("/v1/deployments", json={"model": stage.job(job).fine_tuned_model}).json()["id"]

    def state():
        reply = client.get(f"/v1/deployments/{deployment}").json()
        return reply["state"], reply["stop_reason"] and reply["stop_reason"]["code"]

    assert state() == ("queued", None)
    stage.deploy(deployment)
    for field, value, code in [
        ("monthly_cap_micros", 0, "monthly_cap_reached"),
        ("payment_stops_at", 1, "payment_required"),
        ("permitted_models", ["another/model"], "model_not_permitted"),
    ]:
        assert state() == ("ready", None)
        stage.change(TenantRow, tenant_id, **{field: value})
        assert state() == ("stopped", code)
        stage.change(TenantRow, tenant_id, **{field: None})
    stage.change(AttemptRow, stage.attempt(f"dedicated:{deployment}").id, ended_at=1)
    assert state() == ("starting", None)
    stage.change(DeploymentRow, deployment, min_replicas=0)
    assert state() == ("idle", None)
    stage.change(PoolRow, f"dedicated:{deployment}", failures=MAX_FAILURES, failed_at=time.time())
    assert state() == ("failing", None)
    assert client.get(f"/v1/deployments/{deployment}").json()["status"] == "ready"
