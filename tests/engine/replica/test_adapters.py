"""One adapter's trouble holds up no other tenant's load. A stand-in for the server and the engine stages each fault."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import httpx
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from tunery.engine import attempt as attempt_module
from tunery.engine.attempt import Attempt
from tunery.engine.http import error_response
from tunery.engine.replica.adapters import Adapters


@pytest.fixture(autouse=True)
def _in_a_folder_without_pauses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(attempt_module, "FETCH_PAUSES", (0,))


@asynccontextmanager
async def agent():
    """Yield an agent whose adapters behave as their ids say."""
    calls = Counter()
    hanging = asyncio.Event()

    async def serve_input(request):
        adapter_id = request.match_info["id"]
        calls["fetch", adapter_id] += 1
        if adapter_id == "hanging":
            hanging.set()
            await asyncio.Event().wait()
        replies = {
            "damaged": error_response(409, "It is damaged.", code="data_damaged"),
            "failing": web.Response(status=500),
        }
        return replies.get(adapter_id, web.Response(text="weights"))

    async def load(request):
        adapter_id = (await request.json())["lora_name"]
        calls["load", adapter_id] += 1
        return web.Response(status=500 if adapter_id in ("refused", "fatal") else 200)

    async def health(_):
        return web.Response(status=503 if calls["load", "fatal"] else 200)

    outside = web.Application()
    outside.add_routes(
        [
            web.get("/inputs/{id}/{name}", serve_input),
            web.post("/v1/load_lora_adapter", load),
            web.get("/health", health),
        ]
    )
    async with TestServer(outside) as server, aiohttp.ClientSession(server.make_url("/")) as engine:
        attempt = Attempt.__new__(Attempt)  # without its heartbeats, which would end this process
        attempt._async_http = httpx.AsyncClient(base_url=str(server.make_url("/")), verify=False, trust_env=False)
        attempt.pinned = []
        adapters = Adapters(attempt, engine, SimpleNamespace(max_adapters=8, engine="embedded"))
        app = web.Application()
        app.router.add_put("/adapters/{id}", adapters.put)
        async with TestClient(TestServer(app)) as gateway, attempt._async_http:

            async def put(adapter_id, tenant_id="noisy", **more):
                body = {"idle_seconds": {}, "tenant_id": tenant_id, **more}
                reply = await gateway.put(f"/adapters/{adapter_id}", json=body)
                return reply.status, (await reply.json()).get("error", {}).get("code")

            yield SimpleNamespace(put=put, calls=calls, hanging=hanging, attempt=attempt, adapters=adapters)


@pytest.mark.parametrize(
    ("adapter_id", "reply", "fetches", "loads"),
    [
        ("damaged", (409, "data_damaged"), 1, 0),
        ("refused", (409, "adapter_refused"), 2, 1),
        ("failing", (503, "fetch_failed"), 2, 0),
    ],
)
def test_a_bad_adapter_is_tried_once_however_often_it_is_asked_for(adapter_id, reply, fetches, loads, tmp_path):
    async def check():
        async with agent() as staged:
            for _ in range(2):
                assert await asyncio.gather(*(staged.put(adapter_id) for _ in range(3))) == [reply] * 3
            assert (staged.calls["fetch", adapter_id], staged.calls["load", adapter_id]) == (fetches, loads)
            assert await staged.put("good") == (200, None)

    asyncio.run(check())
    assert [folder.name for folder in (tmp_path / "adapters").iterdir()] == ["good"]


def test_a_replica_loads_no_adapter_above_the_rank_that_it_was_started_for():
    async def check():
        async with agent() as staged:
            staged.attempt.max_rank = 64
            assert await staged.put("large", rank=65) == (503, "rank_too_high")
            assert not staged.calls
            assert await staged.put("good", rank=64) == (200, None)

    asyncio.run(check())


def test_an_engine_that_has_failed_is_not_blamed_on_the_adapter():
    async def check():
        async with agent() as staged:
            assert await staged.put("fatal") == (500, "engine_failed")

    asyncio.run(check())


def test_a_hanging_fetch_holds_up_only_its_own_tenant():
    async def check():
        async with agent() as staged:
            waiting = asyncio.create_task(staged.put("hanging"))
            await staged.hanging.wait()
            assert await staged.put("good", "quiet") == (200, None) and not waiting.done()
            waiting.cancel()

    asyncio.run(check())


def test_a_pinned_adapter_that_is_damaged_or_hangs_holds_up_no_other():
    async def check():
        async with agent() as staged:
            staged.attempt.pinned = ["hanging", "damaged", "good"]
            hanging, *others = staged.adapters.maintain()
            await asyncio.wait(others)
            assert staged.attempt.adapters == ["good"] and staged.adapters.maintain() == [hanging]

    asyncio.run(check())
