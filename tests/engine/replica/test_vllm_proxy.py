"""What the agent tells a gateway when vLLM fails one choice of a request. A stand-in for vLLM stages each fault."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from tunery.catalog.shipped import SHIPPED
from tunery.engine.http import error_response
from tunery.engine.replica.vllm_proxy import VllmProxy
from tunery.engine.replica.vllm_turns import vllm_limits

BASE = SHIPPED[0]
TOKEN = b'data: {"choices": [{"index": 0, "text": "a"}]}\n\n'


@asynccontextmanager
async def proxy(fault=None, failing_seed=None):
    """Yield a way to send requests. The choice with `failing_seed` meets the fault, and the others never end."""
    running = set()

    async def complete(request):
        seed = (await request.json())["seed"]
        if seed == failing_seed and fault == "refused":
            return error_response(400, "It is refused.")
        response = web.StreamResponse()
        await response.prepare(request)
        running.add(seed)
        try:
            await response.write(TOKEN)
            if seed == failing_seed and fault == "died":
                request.transport.close()
            elif seed == failing_seed:
                await response.write(b'data: {"error": {"message": "It failed."}}\n\n')
            await asyncio.Event().wait()
        finally:
            running.remove(seed)

    async def running_become(seeds):
        async with asyncio.timeout(10):
            while running != seeds:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    vllm = web.Application()
    vllm.router.add_post("/v1/completions", complete)
    async with TestServer(vllm) as server, aiohttp.ClientSession(server.make_url("/")) as engine:
        app = web.Application()
        app.add_routes(VllmProxy(engine, None, BASE, vllm_limits(None, 8)).routes())
        async with TestClient(TestServer(app)) as gateway:

            def send(seed, n, stream=True):
                body = {"model": BASE.id, "prompt": "hi", "seed": seed, "n": n, "stream": stream}
                return gateway.post("/v1/completions", json=body)

            yield SimpleNamespace(send=send, running_become=running_become)


@pytest.mark.parametrize(("fault", "message"), [("refused", "It is refused."), ("failed", "It failed.")])
def test_a_later_choices_error_ends_the_stream_and_the_other_choices(fault, message):
    async def check():
        async with proxy(fault, failing_seed=2) as staged:
            reply = await staged.send(seed=0, n=4)
            *_, last_event, _ = (await reply.text()).split("\n\n")
            assert last_event.startswith('data: {"error"') and message in last_event
            await staged.running_become(set())

    asyncio.run(check())


@pytest.mark.parametrize("n", [1, 4])
def test_a_refusal_of_the_first_choice_keeps_its_status(n):
    async def check():
        async with proxy("refused", failing_seed=0) as staged:
            reply = await staged.send(seed=0, n=n)
            assert (reply.status, (await reply.json())["error"]["message"]) == (400, "It is refused.")

    asyncio.run(check())


@pytest.mark.parametrize("n", [1, 4])
def test_the_gateways_connection_is_cut_when_vllms_is(n):
    async def check():
        async with proxy("died", failing_seed=n - 1) as staged:
            with pytest.raises(aiohttp.ClientError):
                await (await staged.send(seed=0, n=n)).read()
            await staged.running_become(set())

    asyncio.run(check())


def test_an_abandoned_request_stops_its_choices_and_gives_its_turns_to_the_next():
    async def check():
        async with proxy() as staged:
            abandoned = await staged.send(seed=0, n=16)
            await staged.running_become(set(range(6)))
            waiting = asyncio.ensure_future(staged.send(seed=100, n=16, stream=False))
            abandoned.close()
            await staged.running_become({100})  # a request for a whole answer is not split
            (await waiting).close()

    asyncio.run(check())
