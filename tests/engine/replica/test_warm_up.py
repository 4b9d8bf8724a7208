import asyncio

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tunery.engine.replica.warm_up import WrongAnswerError, warm_up
from tunery.schemas.attempts import EngineSpec


def test_an_engine_that_does_not_answer_as_the_adapter_did_is_never_ready(tiny_entry):
    probes = [{"token_ids": [1], "logprob": -1.0}]
    merge = {"precision": "float32", "check": {"update": 1, "error": 0}, "files": ["a.json"], "probes": probes}
    spec = EngineSpec(base_model=tiny_entry, engine="vllm", vllm_command="", api_key="", max_adapters=0, merge=merge)

    async def warm(logprob):
        async def complete(_):
            return web.json_response({"choices": [{"logprobs": {"token_logprobs": [logprob]}}]})

        app = web.Application()
        app.router.add_post("/v1/completions", complete)
        async with TestServer(app) as server, aiohttp.ClientSession(server.make_url("")) as engine:
            await warm_up(engine, spec)

    asyncio.run(warm(-1.001))
    with pytest.raises(WrongAnswerError, match=r"0\.5 away from the adapter's"):
        asyncio.run(warm(-1.5))
