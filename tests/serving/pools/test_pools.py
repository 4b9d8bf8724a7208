"""Pools with several real engine replicas serving one model name."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import tiny
from tests.support.asking import ask
from tests.support.server import Server, eventually
from tests.support.tasks import MODEL

POOL = f"shared:{MODEL}"


def test_a_caller_can_shorten_the_wait_for_a_cold_start(server, tenant, tiny_entry):
    server.operator.models.add(tiny_entry.source, id="test/cold", skip_trial=True)
    body, started = {"model": "test/cold", "prompt": "a"}, time.monotonic()
    reply = tenant.http.post("/v1/completions", json=body, headers={"Tunery-Cold-Start-Seconds": "0.2"})
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "5")
    assert 0.2 <= time.monotonic() - started < 3
    assert tenant.http.post("/v1/completions", json=body, headers={"Tunery-Cold-Start-Seconds": "x"}).status_code == 400
    assert tenant.http.post("/v1/completions", json=body).is_success


@pytest.mark.services
@pytest.mark.long
def test_replicas_follow_load_and_no_request_is_dropped(tmp_path, tiny_entry):
    with Server(tmp_path / "data", tiny_entry, requests_per_replica=2, pool_idle_seconds=8) as server:
        tenant, done = server.tenant(), threading.Event()
        server.operator.tenants.update(tenant.id, requests_per_minute=10**6, tokens_per_minute=10**9)
        folder = tiny.save_adapter(tiny_entry, tmp_path / "adapter")
        adapters = [tenant.sdk.adapters.upload(MODEL, folder) for _ in range(3)]
        server.operator.pools.scale(MODEL, max_replicas=2)
        assert server.pool(POOL).replicas == []

        def keep_asking():
            while not done.is_set():
                assert ask(tenant, adapters[0].model, max_completion_tokens=100).choices

        def busy():
            return [replica.status for replica in server.pool(POOL).replicas if replica.requests]

        with ThreadPoolExecutor(8) as pool:
            askers = [pool.submit(keep_asking) for _ in range(8)]
            try:
                eventually(lambda: busy() == ["ready", "ready"], 120)
                server.operator.pools.scale(MODEL, max_replicas=1)
                eventually(lambda: len(server.pool(POOL).replicas) == 1)
                server.operator.pools.scale(MODEL, min_replicas=2)
                eventually(lambda: busy() == ["ready", "ready"], 120)
                (victim, _) = server.replica_processes(POOL, "tunery.engine.server")
                victim.kill()
                eventually(lambda: server.pool(POOL).error)
                eventually(lambda: busy() == ["ready", "ready"] and not server.pool(POOL).error, 120)
            finally:
                done.set()
            assert [asker.exception() for asker in askers] == [None] * 8

        for adapter in adapters[1:] * 5:
            ask(tenant, adapter.model)
        time.sleep(2)
        holders = [[r.id for r in server.pool(POOL).replicas if adapter.id in r.adapters] for adapter in adapters[1:]]
        assert [len(each) for each in holders] == [1, 1]
        server.operator.pools.scale(MODEL, min_replicas=0)
        eventually(lambda: not server.workloads())
