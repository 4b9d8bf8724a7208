"""A replica's workload. It starts an engine, and fetches and loads adapters for it by id."""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from tunery.engine.attempt import Attempt
from tunery.engine.card import GpuUnavailableError
from tunery.engine.forks import ReservedProcess
from tunery.engine.http import application
from tunery.engine.replica.adapters import Adapters
from tunery.engine.replica.commands import engine_command, engine_environment
from tunery.engine.replica.sizing import size_engine
from tunery.engine.replica.warm_up import WrongAnswerError, check_engine
from tunery.memory.budget import DoesNotFitError
from tunery.memory.serving import EmbeddedPlan
from tunery.schemas.attempts import HOST_VARIABLE, EngineSpec, Ports

log = logging.getLogger(__name__)

HOST = os.environ.get(HOST_VARIABLE, "127.0.0.1")
FAMILY = socket.AF_INET6 if ":" in HOST else socket.AF_INET
CHECK_SECONDS = 2.0
HEALTH_SECONDS = 5.0
MAX_FAILED_CHECKS = 6


async def run(attempt: Attempt, reserved: ReservedProcess | None = None) -> int:
    """Serve until the engine exits, and return its status. The engine runs in the `reserved` process."""
    reserved = reserved or ReservedProcess()
    spec = await asyncio.to_thread(_with_weights, attempt, attempt.spec(EngineSpec))
    listener = socket.create_server((HOST, 0), family=FAMILY)
    with socket.create_server((HOST, 0), family=FAMILY) as free:
        ports = Ports(engine=free.getsockname()[1], agent=listener.getsockname()[1])
    plan, card = await asyncio.to_thread(size_engine, spec)
    if isinstance(plan, EmbeddedPlan):
        spec = spec.model_copy(update={"max_adapters": plan.loaded_adapters})
    command = await asyncio.to_thread(engine_command, spec, HOST, ports.engine, Path.cwd(), plan, card)
    reserved.run(command, engine_environment(spec, plan))
    process = reserved.process
    headers = {"Authorization": f"Bearer {spec.api_key}"}
    url = URL.build(scheme="http", host=HOST, port=ports.engine)
    async with aiohttp.ClientSession(url, headers=headers) as engine:
        app, adapters = application(spec.api_key), Adapters(attempt, engine, spec)
        app.router.add_put("/adapters/{id:[a-z0-9-]+}", adapters.put)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        failed_checks = 0
        while process.exitcode is None:
            if await is_healthy(engine):
                failed_checks = 0
                attempt.progress()
                if not attempt.ports:
                    adapters.ignored_kinds = await check_engine(engine, str(url), spec)
                await adapters.tend()
                if not attempt.ports:
                    attempt.ports = ports
                    await asyncio.to_thread(attempt.beat)
            elif attempt.ports and (failed_checks := failed_checks + 1) == MAX_FAILED_CHECKS:
                log.error("The engine has stopped answering")
                process.kill()
            await reserved.wait(CHECK_SECONDS if attempt.ports else 0.1)
        return process.exitcode


def _with_weights(attempt: Attempt, spec: EngineSpec) -> EngineSpec:
    """Fetch a deployment's merged weights, which then stand in for the base model's."""
    if not spec.merge:
        return spec
    folder = Path.cwd() / "merged"
    for name in spec.merge.files:
        attempt.download(f"merged/{name}", folder / name)
        attempt.progress()
    return spec.model_copy(update={"base_model": spec.base_model.model_copy(update={"source": str(folder)})})


async def is_healthy(engine: aiohttp.ClientSession) -> bool:
    with suppress(aiohttp.ClientError, TimeoutError):
        async with engine.get("/health", timeout=aiohttp.ClientTimeout(total=HEALTH_SECONDS)) as response:
            return response.ok
    return False


if __name__ == "__main__":
    engine_process = ReservedProcess()  # before the attempt's thread and the signal's handler exist
    signal.signal(signal.SIGTERM, lambda *_: None)  # it goes on answering until the control plane has drained it
    try:
        sys.exit(f"The engine exited with status {asyncio.run(run(Attempt(), engine_process))}.")
    except (WrongAnswerError, DoesNotFitError, GpuUnavailableError) as error:
        sys.exit(str(error))
