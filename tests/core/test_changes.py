"""Keys and model names stay cached until the database says that they have changed."""

import asyncio
import threading
import time

import pytest
from sqlalchemy import event, text

from tests.support import tasks
from tunery.accounts import keys, tenants
from tunery.accounts.callers import Allowance, Caller, Cap
from tunery.billing.reservations import Reservations
from tunery.core import changes
from tunery.schemas.keys import KeyRequest


def run_sql(platform, statement):
    """Change the database as another server would, even one of an earlier release."""
    with platform.db.write() as session:
        session.connection().execute(text(statement))


def logged(platform):
    with platform.db.read() as session:
        return list(session.connection().execute(text("SELECT number, topic FROM changes ORDER BY number")))


def statements_of(platform):
    statements = []
    event.listen(platform.db.engine, "before_cursor_execute", lambda _, __, sql, *___: statements.append(sql))
    return statements


@pytest.fixture
def always_poll(monkeypatch):
    monkeypatch.setattr(changes, "POLL_SECONDS", 0)


def test_every_change_that_a_cache_depends_on_is_logged(stage):
    """This also fails if a migration rebuilds a table and loses its triggers."""
    tenant = tenants.create_tenant(stage.platform, "acme", None)
    stage.client(tenant.api_key).put("/v1/aliases/a", json={"model": tasks.MODEL}).raise_for_status()
    models = changes.models_of(tenant.id)
    assert logged(stage.platform)[-1].topic == models
    run_sql(
        stage.platform,
        "INSERT INTO adapters (id, created_at, tenant_id, model, base_model_id, rank, alpha, size, blob_prefix, "
        f"thinking) VALUES ('a', 1, '{tenant.id}', 'ft:a', '{tasks.MODEL}', 1, 1, 1, 'a/', false)",
    )
    for statement, topic in [
        ("UPDATE tenants SET suspended_at = 1", tenant.id),
        ("UPDATE api_keys SET revoked_at = 1", tenant.api_key_id),
        ("DELETE FROM api_keys", tenant.api_key_id),
        ("UPDATE aliases SET replaced_at = 1", models),
        ("DELETE FROM aliases", models),
        ("UPDATE adapters SET deleted_at = 1", models),
        ("DELETE FROM adapters", models),
        ("INSERT INTO prices (id, created_at, effective_at, rates) VALUES ('p', 1, 1, '{}')", changes.CATALOG),
        ("UPDATE prices SET effective_at = 2", changes.CATALOG),
        ("DELETE FROM prices", changes.CATALOG),
        ("INSERT INTO base_models (id, created_at, name, entry) VALUES ('b', 1, 'b', '{}')", changes.CATALOG),
        ("UPDATE base_models SET retired_at = 1 WHERE id = 'b'", changes.CATALOG),
        ("DELETE FROM base_models WHERE id = 'b'", changes.CATALOG),
    ]:
        last = logged(stage.platform)[-1].number
        run_sql(stage.platform, statement)
        assert logged(stage.platform)[-1] == (last + 1, topic), statement


@pytest.mark.usefixtures("always_poll")
def test_a_key_is_read_once_and_its_revocation_elsewhere_leaves_other_keys_cached(stage):
    tenant = tenants.create_tenant(stage.platform, "acme", None)
    other = keys.create_key(stage.platform, tenant.id, KeyRequest(name="other"), None)
    kept = stage.client(tenant.api_key)
    revoked = stage.client(other.api_key)
    assert kept.get("/v1/files").is_success and revoked.get("/v1/files").is_success

    run_sql(stage.platform, f"UPDATE api_keys SET revoked_at = 1 WHERE id = '{other.id}'")
    statements = statements_of(stage.platform)
    assert kept.get("/v1/files").is_success
    assert not [sql for sql in statements if "api_keys" in sql]
    assert revoked.get("/v1/files").status_code == 401


@pytest.mark.parametrize("database_url", [None])
def test_a_cached_key_expires(stage, monkeypatch):
    expires_at = int(time.time()) + 100
    key = stage.tenant().post("/v1/keys", json={"name": "brief", "expires_at": expires_at}).json()["api_key"]
    assert stage.client(key).get("/v1/files").is_success
    monkeypatch.setattr(time, "time", lambda: expires_at)
    assert stage.client(key).get("/v1/files").json()["error"]["message"] == "This key has expired."


@pytest.mark.usefixtures("always_poll")
@pytest.mark.parametrize("database_url", [None])
@pytest.mark.parametrize("fault", ["changed while it was read", "the log was cut"])
def test_a_value_that_may_have_missed_a_change_is_read_again(platform, fault):
    tenant_id = tenants.create_tenant(platform, "acme", None).id
    cache = changes.WatchedCache(platform.db)
    reading = threading.Event()
    finish = threading.Event()

    def read_slowly():
        reading.set()
        finish.wait(10)
        return "old"

    async def scene():
        first = asyncio.create_task(cache.get("name", read_slowly, lambda _: [tenant_id]))
        await asyncio.to_thread(reading.wait, 10)
        if fault == "the log was cut":
            finish.set()
            await first
            run_sql(platform, "UPDATE tenants SET name = 'new'")
            run_sql(platform, "UPDATE api_keys SET name = 'new'")
            run_sql(platform, f"DELETE FROM changes WHERE topic = '{tenant_id}'")
        else:
            run_sql(platform, "UPDATE tenants SET name = 'new'")
            await cache.get("another", lambda: "value")
            finish.set()
            await first
        return await cache.get("name", lambda: "new", lambda _: [tenant_id])

    assert asyncio.run(scene()) == "new"


def test_the_spending_of_many_capped_keys_is_read_in_one_query(platform):
    tenant_id = tenants.create_tenant(platform, "acme", None).id
    capped = [Caller(tenant_id, f"key-{n}", allowance=Allowance((Cap(f"key-{n}", 5),))) for n in range(20)]
    reservations = Reservations(platform.db)

    async def check_all():
        for caller in capped:
            await reservations.check(caller)

    asyncio.run(check_all())
    reservations._snapshots.clear()
    statements = statements_of(platform)
    asyncio.run(check_all())
    assert len([sql for sql in statements if "spending" in sql]) == 1
