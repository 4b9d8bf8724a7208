"""Starts a training pool's replica, and watches over it while it serves."""

import asyncio
import os
import socket
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import NoReturn

from aiohttp import web

from tunery.engine.attempt import Attempt
from tunery.engine.model import LoadedModel
from tunery.schemas.attempts import HOST_VARIABLE, PORT_VARIABLE, Ports, TrainingPoolSpec
from tunery.schemas.models import RANK_CEILING
from tunery.training_pool.adapters import Adapters
from tunery.training_pool.failures import end_replica
from tunery.training_pool.group.leader import Group
from tunery.training_pool.loading import open_pool
from tunery.training_pool.openmp import release_workers
from tunery.training_pool.operations import Pool
from tunery.training_pool.server import application

WATCH_SECONDS = 0.2
_HEADER_BYTES = 16 * 2**20  # room in a file for the names of its tensors


def serve(attempt: Attempt, spec: TrainingPoolSpec, stopping: threading.Event) -> NoReturn:
    with ExitStack() as stack:
        group = stack.enter_context(Group(attempt, spec, stopping)) if spec.gpus.count > 1 else None
        pool = open_pool(attempt, spec, stack, stopping, group)
        asyncio.run(serve_pool(attempt, spec, pool, stopping, group))


async def serve_pool(
    attempt: Attempt, spec: TrainingPoolSpec, pool: Pool, stopping: threading.Event, group: Group | None
) -> NoReturn:
    """Take the runners' operations on a pool that is open. The first heartbeat from here says where."""
    release_workers()  # those that loaded the model
    adapters = Adapters(pool, Path.cwd() / "adapters", attempt.send_heartbeat, group.end if group else end_replica)
    host = os.environ.get(HOST_VARIABLE, "127.0.0.1")
    address = (host, int(os.environ.get(PORT_VARIABLE, 0)))
    listener = socket.create_server(address, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    runner = web.AppRunner(application(adapters, spec.key, _largest_file(pool.model)), access_log=None)
    await runner.setup()
    await web.SockSite(runner, listener).start()
    port = listener.getsockname()[1]
    attempt.layout = group.layout if group else None
    attempt.pool = adapters
    attempt.ports = Ports(engine=port, agent=port)
    await asyncio.to_thread(attempt.send_heartbeat)
    seen = pool.turns.progress
    while True:
        if pool.turns.is_idle or pool.turns.progress != seen:  # otherwise an operation may be hung
            seen = pool.turns.progress
            attempt.progress()
        adapters.stopping = stopping.is_set()
        adapters.move_out_idle()
        await asyncio.sleep(WATCH_SECONDS)


def _largest_file(model: LoadedModel) -> int:
    """Return the most bytes that a file of an adapter can have: the optimiser's two float32 moments at the top rank."""
    layers = map(model.network.get_submodule, model.linear_layers)
    return sum(8 * RANK_CEILING * int(layer.in_features + layer.out_features) for layer in layers) + _HEADER_BYTES
