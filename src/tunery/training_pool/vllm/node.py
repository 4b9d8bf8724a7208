"""Runs the vLLM servers of a node other than the leader's.

The nodes meet in the replica's store. The leader leaves the servers' sizes there, and each node answers with where its
relay listens, or with why its servers did not start.
"""

import asyncio
import socket
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from aiohttp import web
from pydantic import TypeAdapter
from torch.distributed import Store
from yarl import URL

from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.vllm import relay
from tunery.training_pool.vllm.process import NotStartedError, RunningVllm, launch, wait_for
from tunery.training_pool.vllm.sizes import Sizes

POLL_SECONDS = 0.2
_SIZES_KEY = "samplers/sizes"
_SIZES = TypeAdapter(Sizes)


@dataclass(frozen=True)
class _Answer:
    relay_url: str = ""
    error: str = ""


_ANSWER = TypeAdapter(_Answer)


def announce_sizes(store: Store, sizes: Sizes) -> None:
    """On the leader, let the other nodes start their servers."""
    store.set(_SIZES_KEY, _SIZES.dump_json(sizes).decode())


def relay_url_of(store: Store, node: int) -> str | None:
    """On the leader, return where a node's relay listens, or None while it starts. Raise if it has failed to."""
    if not store.check([_answer_key(node)]):
        return None
    answer = _ANSWER.validate_json(store.get(_answer_key(node)))
    if answer.error:
        raise NotStartedError(answer.error)
    return answer.relay_url


def serve_samplers(spec: TrainingPoolSpec, layout: PoolLayout, node: int, store: Store, host: str) -> NoReturn:
    """Serve the leader on the address `host`, and raise `ConnectionError` if one of this node's servers is lost.

    If a server does not start, the leader is told, and decides whether the replica goes on.
    """
    limits = relay.disk_limits(spec)
    while not store.check([_SIZES_KEY]):
        time.sleep(POLL_SECONDS)
    try:
        with launch(spec, layout, node, _SIZES.validate_json(store.get(_SIZES_KEY))) as launched:
            servers = wait_for(launched, lambda: None)
            app = relay.application(servers, relay.authorization(spec), Path.cwd() / f"relayed-{node}", limits)
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.create_server((host, 0), family=family) as listener:
                url = URL.build(scheme="http", host=host, port=listener.getsockname()[1])
                _answer(store, node, _Answer(relay_url=str(url)))
                asyncio.run(_relay_until_lost(app, listener, servers))
    except NotStartedError as error:
        _answer(store, node, _Answer(error=str(error)))
    while True:
        threading.Event().wait()


async def _relay_until_lost(app: web.Application, listener: socket.socket, servers: list[RunningVllm]) -> NoReturn:
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        while all(server.process.poll() is None for server in servers):  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        raise ConnectionError("One of the training pool's vLLM servers has ended.")
    finally:
        await runner.cleanup()


def _answer(store: Store, node: int, answer: _Answer) -> None:
    store.set(_answer_key(node), _ANSWER.dump_json(answer).decode())


def _answer_key(node: int) -> str:
    return f"samplers/node/{node}"
