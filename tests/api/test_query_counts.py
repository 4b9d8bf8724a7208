"""No list makes a query for each of its rows, and no write reads all that a tenant has ever made."""

from functools import partial

from tests.support import tasks
from tests.support.queries import counting
from tunery.continuous.tables import CycleRow, ScheduleRow
from tunery.serving.aliases.service import aliases_using


def queries(stage, send):
    send().raise_for_status()  # so that the key is in the cache
    counts = []
    for _ in range(2):  # the key may still leave the cache during one of these
        with counting(stage.platform.db) as asked:
            send().raise_for_status()
        counts.append(asked.queries)
    return min(counts)


def test_longer_lists_take_no_more_queries(stage):
    client = stage.tenant()
    for _ in range(2):
        job_id = stage.admit(stage.submit(client))
        stage.report(job_id, 0, full_valid_mean_reward=0)
        stage.checkpoint(job_id, 1, score=1)
        stage.finish(job_id)
        client.post("/v1/deployments", json={"model": tasks.MODEL}).raise_for_status()
    for name in "ab":
        client.post("/v1/trainers", json={"name": name, "model": tasks.MODEL}).raise_for_status()
    client.put("/v1/aliases/live", json={"model": tasks.MODEL}).raise_for_status()
    shared = {"tenant_id": stage.job(job_id).tenant_id, "alias": "live", "settings": {}}
    with stage.platform.db.write() as session:
        session.add(ScheduleRow(**shared, id="schedule", key_id="key"))
        session.flush()
        cycle = {"schedule_id": "schedule", "incumbent": "m", "new_since": 0, "budget_micros": 1, "job_id": job_id}
        session.add_all(CycleRow(**shared, **cycle, id=name) for name in "ab")
    for path in [
        "fine_tuning/jobs",
        f"fine_tuning/jobs/{job_id}/checkpoints",
        "deployments",
        "trainers",
        "aliases/live/cycles",
    ]:
        assert len(client.get(f"/v1/{path}").raise_for_status().json()["data"]) > 1
        one, all_of_them = (
            queries(stage, partial(client.get, f"/v1/{path}", params={"limit": limit})) for limit in (1, 100)
        )
        assert one == all_of_them, path


def test_finding_the_aliases_on_a_model_does_not_load_their_history(stage):
    client = stage.tenant()
    for model in [tasks.MODEL, tasks.REAL_MODEL] * 3:
        client.put("/v1/aliases/live", json={"model": model}).raise_for_status()
    tenant_id = client.get("/v1/models/live").json()["owned_by"]
    with stage.platform.db.read() as session, counting(stage.platform.db) as asked:
        assert aliases_using(session, tenant_id, tasks.MODEL) == ["live"]
        assert aliases_using(session, tenant_id, tasks.MODEL, or_after_rollback=False) == []
    assert asked.rows == 0


def test_deleted_deployments_add_no_queries_to_creating_one(stage):
    client = stage.tenant()

    def create_and_delete():
        made = client.post("/v1/deployments", json={"model": tasks.MODEL}).raise_for_status().json()
        return client.delete(f"/v1/deployments/{made['id']}")

    assert queries(stage, create_and_delete) == queries(stage, create_and_delete)
