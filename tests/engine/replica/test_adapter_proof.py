"""An engine that would serve the base model in an adapter's name, or refuse every chat, is found out."""

import asyncio
import os
import shutil
import socket
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import httpx
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support import tiny
from tests.support.server import eventually
from tunery.engine.replica.adapter_proof import ignored_kinds
from tunery.engine.replica.adapters import Adapters, LoadError
from tunery.engine.replica.commands import engine_command, engine_environment
from tunery.engine.replica.processes import kill_tree
from tunery.engine.replica.warm_up import WrongAnswerError, check_engine
from tunery.schemas.attempts import EngineSpec
from tunery.weights import is_model_file, linear_modules

VLLM = Path(__file__).parents[3] / "infra/vllm-on-cpu"


def spec_of(entry, adapters):
    return EngineSpec(base_model=entry, engine="vllm", vllm_command=str(VLLM), api_key="key", max_adapters=adapters)


def test_an_adapter_on_a_layer_that_the_engine_ignores_is_never_loaded(tiny_entry, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = tiny.save_adapter(tiny_entry, tmp_path / "source", target_modules=["q_proj", "up_proj"])

    async def fetch(name, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / path.name, path)

    adapters = Adapters(SimpleNamespace(fetch=fetch), None, spec_of(tiny_entry, 2))
    adapters.ignored_kinds = {"model.layers.*.mlp.up_proj", "model.layers.*.mlp.down_proj"}
    with pytest.raises(LoadError, match=r"does not apply adapters to model\.layers\.\*\.mlp\.up_proj$"):
        asyncio.run(adapters._load("adapter-1"))


def test_an_engine_that_completes_text_but_refuses_chats_is_never_ready(tiny_entry):
    async def check():
        async def complete(_):
            return web.json_response({"choices": [{}]})

        async def refuse(_):
            return web.Response(status=400, text="chat_template_kwargs is not supported")

        app = web.Application()
        app.add_routes([web.post("/v1/completions", complete), web.post("/v1/chat/completions", refuse)])
        async with TestServer(app) as server, aiohttp.ClientSession(server.make_url("")) as engine:
            await check_engine(engine, "", spec_of(tiny_entry, 0))

    with pytest.raises(WrongAnswerError, match="first chat: chat_template_kwargs"):
        asyncio.run(check())


def test_mistrals_second_copy_of_the_weights_is_not_a_model_file():
    assert is_model_file("model.safetensors") and not is_model_file("consolidated.safetensors")


@contextmanager
def vllm(spec, work):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        port = reserved.getsockname()[1]
    command = engine_command(spec, "127.0.0.1", port, work)
    process = psutil.Popen(command, env=os.environ | engine_environment(spec))
    headers = {"Authorization": f"Bearer {spec.api_key}"}
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers, timeout=120) as http:

            def ready():
                assert process.poll() is None
                try:
                    return http.get("/health").is_success
                except httpx.TransportError:
                    return False

            eventually(ready, 500)
            yield http
    finally:
        kill_tree(process)


@pytest.mark.services
@pytest.mark.long
@pytest.mark.timeout(600)
def test_real_vllm_chats_beside_mistrals_files_and_shows_which_adapters_it_ignores(tmp_path):
    entry = tiny.build(model := tmp_path / "model", "mistral", head_size=32)
    (model / "model.safetensors").rename(model / "shard.safetensors")
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "shard.safetensors"}}')
    layers = linear_modules(model)
    shutil.copyfile(model / "shard.safetensors", model / "consolidated.safetensors")
    for name in ("tekken.json", "params.json"):
        (model / name).write_text("{}")
    with vllm(spec_of(entry, 2), tmp_path) as http:
        chat = {"model": entry.id, "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        http.post(
            "/v1/chat/completions", json=chat | {"chat_template_kwargs": {"enable_thinking": False}}
        ).raise_for_status()
        misnamed = {"model.language_model.layers.0.mlp.up_proj": layers["model.layers.0.mlp.up_proj"]}
        assert ignored_kinds(http, layers | misnamed, tmp_path) == {"model.language_model.layers.*.mlp.up_proj"}
