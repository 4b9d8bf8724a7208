"""What the agent tells a gateway when vLLM fails one choice of a request. A stand-in for vLLM stages each fault."""

import asyncio
import re
from collections import defaultdict
from contextlib import asynccontextmanager
from dataclasses import replace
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
CPU_LIMITS = vllm_limits(None, 8)
TOKEN = b'data: {"choices": [{"index": 0, "text": "a"}]}\n\n'


@asynccontextmanager
async def proxy(fault=None, failing_seed=None, limits=CPU_LIMITS):
    """Yield a way to send requests. The choice with `failing_seed` meets the fault, and the others never end."""
    running = set()
    rendering = set()
    rendered_together = []  # how many prompts were being rendered as each one arrived
    prefills = defaultdict(asyncio.Event)  # by prompt; one that starts with "slow" has no token until this is set

    async def complete(request):
        body = await request.json()
        seed = body["seed"]
        prompt = str(body["prompt"])
        rendering.add(seed)
        rendered_together.append(len(rendering))
        await asyncio.sleep(0.005)
        rendering.discard(seed)
        if seed == failing_seed and fault == "refused":
            return error_response(400, "It is refused.")
        response = web.StreamResponse()
        await response.prepare(request)
        name = seed if prompt == "hi" else f"{prompt} {seed}"
        running.add(name)
        try:
            if prompt.startswith("slow"):
                await prefills[prompt].wait()
            await response.write(TOKEN)
            if seed == failing_seed and fault == "died":
                request.transport.close()
            elif seed == failing_seed:
                await response.write(b'data: {"error": {"message": "It failed."}}\n\n')
            await asyncio.Event().wait()
        finally:
            running.remove(name)

    async def running_become(seeds):
        async with asyncio.timeout(10):
            while running != seeds:  # noqa: ASYNC110
                await asyncio.sleep(0.01)

    vllm = web.Application()
    vllm.router.add_post("/v1/completions", complete)
    async with TestServer(vllm) as server, aiohttp.ClientSession(server.make_url("/")) as engine:
        app = web.Application()
        app.add_routes(VllmProxy(engine, None, BASE, limits).routes())
        async with TestClient(TestServer(app)) as gateway:

            def send(seed, n, stream=True, prompt="hi"):
                body = {"model": BASE.id, "prompt": prompt, "seed": seed, "n": n, "stream": stream}
                return gateway.post("/v1/completions", json=body, headers={"Tunery-Request": str(seed)})

            async def abandon(seed):
                return await (await gateway.post("/abandon", headers={"Tunery-Request": str(seed)})).json()

            yield SimpleNamespace(
                send=send,
                abandon=abandon,
                running_become=running_become,
                rendered_together=rendered_together,
                prefills=prefills,
            )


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


def test_a_requests_choices_are_rendered_one_at_a_time_and_then_run_together():
    async def check():
        async with proxy(limits=replace(CPU_LIMITS, sequences=32, long_prompt_tokens=2048)) as staged:
            reply = await staged.send(seed=0, n=16)
            await staged.running_become(set(range(16)))
            assert staged.rendered_together == [1] * 16
            reply.close()

    asyncio.run(check())


def test_abandoning_stops_every_choice_but_lets_a_prefill_that_has_begun_reach_its_first_token():
    async def check():
        async with proxy() as staged:
            reply = await staged.send(seed=0, n=2, prompt=["fast", "slow", "later", "last"])
            await staged.running_become({"fast 0", "fast 1", "slow 0"})
            assert await staged.abandon(seed=0) == {"prompts_begun": 2}
            await staged.running_become({"slow 0"})
            staged.prefills["slow"].set()
            assert re.findall(r'"index":(\d)', await reply.text()) == ["0", "1", "2"]
            await staged.running_become(set())
            assert await staged.abandon(seed=1) == {"prompts_begun": None}

    asyncio.run(check())
