"""One tenant's calls, threads and bodies are limited, and another tenant does not notice."""

import asyncio
import threading

import httpx
import pytest

from tunery.accounts import callers, keys
from tunery.api import fair_shares
from tunery.core.threads import THREADS_PER_OWNER

pytestmark = pytest.mark.parametrize("database_url", [None])


def customer_of(stage, client):
    return stage.client(client.post("/v1/keys", json={"name": "customer", "scope": "inference"}).json()["api_key"])


def on_one_loop(app, client):
    return httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test", headers=client.headers)


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110 - other threads make it true
            await asyncio.sleep(0.005)


def test_every_route_is_rate_limited_and_customers_cannot_lock_their_tenant_out(stage, monkeypatch):
    monkeypatch.setattr(callers, "API_CALLS_PER_MINUTE", 20)
    noisy = stage.tenant()
    quiet = stage.tenant()
    with stage.platform.db.write() as session:
        session.connection().exec_driver_sql("UPDATE tenants SET requests_per_minute = 1")
    first = customer_of(stage, noisy)
    second = customer_of(stage, noisy)

    assert [first.get("/v1/models").status_code for _ in range(3)] == [200, 200, 429]
    assert second.get("/v1/models").status_code == 200
    replies = [noisy.get("/v1/files") for _ in range(25)]
    assert all(reply.is_success for reply in replies[:18])  # two more calls made the keys
    refusal = next(reply for reply in replies if reply.status_code == 429)
    assert "limited to 20 API calls a minute" in refusal.json()["error"]["message"]
    assert int(refusal.headers["Retry-After"]) >= 1
    assert quiet.get("/v1/files").status_code == 200


def test_a_tenants_slow_calls_take_only_its_own_threads(stage, monkeypatch):
    noisy = on_one_loop(stage.app, stage.tenant())
    quiet = on_one_loop(stage.app, stage.tenant())
    running = []
    finish = threading.Event()
    list_keys = keys.list_keys

    def hang(*arguments):
        running.append(1)
        finish.wait(20)
        return list_keys(*arguments)

    monkeypatch.setattr(keys, "list_keys", hang)

    async def scene():
        slow = asyncio.gather(*(noisy.get("/v1/keys") for _ in range(45)))
        await until(lambda: len(running) >= THREADS_PER_OWNER)
        for path in ("/v1/files", "/healthz"):
            assert (await quiet.get(path)).status_code == 200
        at_once = len(running)
        finish.set()
        return at_once, {reply.status_code for reply in await slow}

    assert asyncio.run(scene()) == (THREADS_PER_OWNER, {200})


def test_unfinished_bodies_count_against_their_tenant_until_their_requests_end(stage, monkeypatch):
    monkeypatch.setattr(fair_shares, "MAX_BYTES_PER_TENANT", 100_000)
    noisy = on_one_loop(stage.app, stage.tenant())
    quiet = on_one_loop(stage.app, stage.tenant())
    padded = b'{"name": "a"}' + b" " * 60_000

    def post(client, content):
        return client.post("/v1/keys", content=content, headers={"Content-Type": "application/json"})

    async def scene():
        arrived = asyncio.Event()
        finish = asyncio.Event()

        async def unfinished():
            yield padded
            arrived.set()
            await finish.wait()

        first = asyncio.create_task(post(noisy, unfinished()))
        await arrived.wait()
        refusal = await post(noisy, padded)
        assert (refusal.status_code, refusal.headers["Retry-After"]) == (429, "1")
        assert (await post(noisy, padded.strip())).status_code == 200
        assert (await post(quiet, padded)).status_code == 200
        finish.set()
        assert (await first).status_code == 200
        assert (await post(noisy, padded)).status_code == 200

    asyncio.run(scene())


def test_unread_replies_count_against_their_tenant(stage, monkeypatch):
    monkeypatch.setattr(fair_shares, "SMALL_BODY_BYTES", 10)
    monkeypatch.setattr(fair_shares, "MAX_BYTES_PER_TENANT", 20)
    client = stage.tenant()
    reader = on_one_loop(stage.app, client)

    async def scene():
        stalled = asyncio.Event()
        read = asyncio.Event()

        async def behind_a_full_socket(scope, receive, send):
            """Uvicorn takes a part of a reply at once, and makes the next part wait until the client has read it."""
            parts = []

            async def send_slowly(message):
                parts.append(message)
                if len(parts) == 3:
                    stalled.set()
                    await read.wait()
                await send(message)

            await stage.app(scope, receive, send_slowly)

        unread = asyncio.create_task(on_one_loop(behind_a_full_socket, client).get("/v1/keys"))
        await until(stalled.is_set)
        assert "unread replies" in (await reader.get("/v1/keys")).json()["error"]["message"]
        read.set()
        assert (await unread).json() == (await reader.get("/v1/keys")).json()

    asyncio.run(scene())
