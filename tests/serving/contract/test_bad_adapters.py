"""An adapter that cannot be loaded fails its owner's requests with the cause, and the engine goes on for everyone."""

import sqlite3
from contextlib import closing

import openai
import pytest

from tests.support.asking import ask
from tests.support.tasks import MODEL
from tunery import APIError

pytestmark = pytest.mark.timeout(900)


def test_a_missing_zeroed_or_refused_adapter_fails_only_its_own_requests(server, tenant, folders, tmp_path):
    ask(tenant, MODEL)
    replicas = [replica.id for replica in server.pool(f"shared:{MODEL}").replicas]
    missing, zeroed, refused, good = (tenant.sdk.adapters.upload(MODEL, folders[0]) for _ in range(4))

    def weights(adapter):
        return server.folder / "blobs/tenants" / tenant.id / "adapters" / adapter.id / "adapter_model.safetensors"

    weights(missing).unlink()
    weights(zeroed).write_bytes(weights(zeroed).read_bytes()[:-64] + bytes(64))
    weights(refused).write_bytes(bytes(weights(refused).stat().st_size))
    with closing(sqlite3.connect(server.folder / "tunery.db")) as database, database:  # as an earlier release left it
        database.execute("DELETE FROM blobs WHERE owner_id = ?", [refused.id])
    expected = [
        (missing, "data_damaged", f"{missing.id} is missing"),
        (zeroed, "data_damaged", f"{zeroed.id} is damaged"),
        (refused, "adapter_refused", "the engine refuses its weights"),
    ]
    for adapter, code, cause in expected * 2:
        with pytest.raises(openai.ConflictError, match=cause) as raised:
            ask(tenant, adapter.model)
        assert raised.value.code == code and adapter.model in raised.value.message
    with pytest.raises(APIError, match=f"{zeroed.id} is damaged"):
        tenant.sdk.adapters.download(zeroed.id, tmp_path)
    assert not list(tmp_path.iterdir())
    assert ask(tenant, good.model).choices
    assert [replica.id for replica in server.pool(f"shared:{MODEL}").replicas] == replicas
