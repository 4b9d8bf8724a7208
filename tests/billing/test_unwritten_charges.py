"""Charges that the database does not take are kept, and new work is refused until they are written."""

import asyncio
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest
from sqlalchemy import event
from sqlmodel import select
from typer.testing import CliRunner

from tests.support.server import eventually
from tunery.accounts.tenants import create_tenant
from tunery.api.logs import JsonFormatter
from tunery.billing import ledger_writer, unwritten
from tunery.billing.ledger import Charge
from tunery.billing.ledger_writer import LedgerWriter
from tunery.billing.tables import LedgerRow
from tunery.cli.main import app
from tunery.core.errors import ApiError
from tunery.operations.storage_watch import StorageWatch

TEXT = logging.Formatter("%(asctime)s %(levelname)s %(message)s")


@pytest.fixture
def charge(platform, monkeypatch):
    for name in ("RETRY_SECONDS", "HOLD_SECONDS", "CLOSE_SECONDS"):
        monkeypatch.setattr(ledger_writer, name, 0.02)
    tenant_id = create_tenant(platform, "acme", None).id
    return lambda source: Charge(tenant_id, "output_tokens", source, 7, 10**6, "m")


@contextmanager
def read_only(platform):
    """Have the database refuse writes. Connections that PostgreSQL opens meanwhile stay read-only afterwards."""
    db = platform.db
    if db.is_sqlite:
        event.listen(db.engine, "checkout", refuse := lambda opened, *_: opened.execute("PRAGMA query_only=ON"))
        yield
        event.remove(db.engine, "checkout", refuse)
        db.engine.dispose()
        return
    server, _, name = platform.settings.database_url.rpartition("/")
    with psycopg.connect(f"{server}/postgres", autocommit=True) as admin:
        admin.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        db.engine.dispose()
        yield
        admin.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")


def written(platform):
    with platform.db.read() as session:
        return sorted(session.exec(select(LedgerRow.source_key)))


def test_owed_charges_refuse_new_work_and_are_written_with_no_further_traffic(platform, charge):
    async def run():
        writer = LedgerWriter(platform.db)
        with read_only(platform):
            await asyncio.gather(writer.record([charge("a")]), writer.record([charge("b")]))
            with pytest.raises(ApiError, match="cannot record usage") as refused:
                writer.require_writable()
            assert (refused.value.status, refused.value.code, written(platform)) == (503, "billing_unavailable", [])
        await asyncio.to_thread(eventually, lambda: not platform.db.write_fault)

    asyncio.run(run())
    assert written(platform) == ["a", "b"]


def test_an_idle_server_says_that_it_cannot_bill_and_then_that_it_can(stage):
    watch = StorageWatch(stage.platform)
    client = stage.tenant()
    with read_only(stage.platform):
        watch.look()
        health = client.get("/healthz")
        assert (health.status_code, "read-only" in health.json()["error"]["message"]) == (503, True)
        assert client.get("/healthz?reachable=true").raise_for_status().json()["status"] == "cannot_bill"
        change = client.post("/v1/keys", json={"name": "a"})
        assert (change.status_code, change.json()["error"]["code"]) == (503, "storage_unavailable")
        assert client.get("/v1/files").status_code == 200
    watch.look()
    watch.look()  # the first may get a connection that is still read-only
    assert client.get("/healthz").json() == {"status": "ok"}


@pytest.mark.parametrize("database_url", [None])
def test_charges_given_up_at_shutdown_are_billed_once_from_a_log_of_either_format(platform, charge, caplog, tmp_path):
    async def run():
        writer = LedgerWriter(platform.db)
        writer.record([charge("a"), charge("b")])
        await writer.close()
        writer._thread.shutdown()  # a commit that starts late must also meet the read-only database
        await writer.record([charge("c")])

    with read_only(platform):
        asyncio.run(run())
    forged = f"A grader said: {unwritten.MARKER} {{}}"
    quoted = TEXT.format(logging.makeLogRecord({"levelname": "ERROR", "msg": forged}))
    for formatter, billed in [(TEXT, 3), (JsonFormatter(), 0)]:
        (tmp_path / "log").write_text("\n".join([quoted, *map(formatter.format, caplog.records)]))
        command = ["bill-log", str(tmp_path / "log"), "--data-dir", str(platform.settings.data_dir)]
        assert f"names 3 charge(s). {billed} were billed" in CliRunner().invoke(app, command).output
    assert written(platform) == ["a", "b", "c"]


def test_a_charge_that_the_ledger_can_never_hold_keeps_out_no_other(platform, charge, caplog, monkeypatch):
    monkeypatch.setattr(ledger_writer, "HOLD_SECONDS", 30)

    async def run():
        await LedgerWriter(platform.db).record([charge("a"), Charge("nobody", "input_tokens", "b", 1, 1, "m")])

    asyncio.run(run())
    assert (written(platform), platform.db.write_fault, '"nobody"' in caplog.text) == (["a"], None, True)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_charges_are_written_while_the_default_threads_are_busy(platform, charge, monkeypatch):
    monkeypatch.setattr(ledger_writer, "HOLD_SECONDS", 10)
    done = threading.Event()

    async def run():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        asyncio.get_running_loop().run_in_executor(None, done.wait)
        await LedgerWriter(platform.db).record([charge("a")])
        found = written(platform)
        done.set()
        return found

    assert asyncio.run(run()) == ["a"]
