"""The program that a replica runs: `python -m tunery.engine.agent`.

The agent starts an engine (vLLM or the embedded engine), checks that it answers correctly, and tells the control plane
that the replica is ready. After that it watches the engine's health, and downloads and loads adapters when the gateway
asks for them by id. Inference requests go straight to the engine, except that those for a shared vLLM wait in the agent
for their tenant's turn.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import aiohttp
from aiohttp import web
from yarl import URL

from tunery.engine.attempt import Attempt, RefusedError
from tunery.engine.card import GpuUnavailableError
from tunery.engine.faults import report, reporting
from tunery.engine.forks import ReservedProcess
from tunery.engine.http import application
from tunery.engine.replica.adapters import Adapters
from tunery.engine.replica.commands import engine_command, engine_environment
from tunery.engine.replica.engine_exits import explain_exit
from tunery.engine.replica.health import is_healthy
from tunery.engine.replica.sizing import size_engine
from tunery.engine.replica.vllm_models import adapt_copies, copied_layers
from tunery.engine.replica.vllm_proxy import VllmProxy
from tunery.engine.replica.vllm_turns import vllm_limits
from tunery.engine.replica.warm_up import WrongAnswerError, check_engine
from tunery.memory.budget import DoesNotFitError
from tunery.memory.serving import EmbeddedPlan, VllmPlan
from tunery.schemas.attempts import (
    DATA_DAMAGED,
    ENGINE_FAILED,
    ENGINE_KEEP_ALIVE_SECONDS,
    HOST_VARIABLE,
    EngineSpec,
    Ports,
    Result,
)
from tunery.schemas.jobs import JobError
from tunery.weights import model_folder

log = logging.getLogger(__name__)

HOST = os.environ.get(HOST_VARIABLE, "127.0.0.1")
FAMILY = socket.AF_INET6 if ":" in HOST else socket.AF_INET
CHECK_SECONDS = 2.0
MAX_FAILED_CHECKS = 6
PINNED_SECONDS = 10.0  # the longest that a new replica waits for its pinned adapters before it takes requests


async def run(attempt: Attempt, reserved: ReservedProcess) -> int:
    """Serve until the engine exits, and return its status. The engine runs in the `reserved` process."""
    spec = await asyncio.to_thread(_with_merged_weights, attempt, attempt.spec(EngineSpec))
    attempt.max_rank = spec.max_rank
    listener = socket.create_server((HOST, 0), family=FAMILY)
    with socket.create_server((HOST, 0), family=FAMILY) as engine_port_finder:
        ports = Ports(engine=engine_port_finder.getsockname()[1], agent=listener.getsockname()[1])
    plan, card = await asyncio.to_thread(size_engine, spec)
    if isinstance(plan, EmbeddedPlan):
        spec = spec.model_copy(update={"max_adapters": plan.loaded_adapters})
    command = await asyncio.to_thread(engine_command, spec, HOST, ports.engine, Path.cwd(), plan, card)
    reserved.run(command, engine_environment(spec, plan))
    process = reserved.process
    headers = {"Authorization": f"Bearer {spec.api_key}"}
    url = URL.build(scheme="http", host=HOST, port=ports.engine)
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=ENGINE_KEEP_ALIVE_SECONDS)
    async with aiohttp.ClientSession(url, headers=headers, connector=connector) as engine:
        app = application(spec.api_key)
        adapters = Adapters(attempt, engine, spec)
        adapters.rewrites = await asyncio.to_thread(_adapter_rewrites, spec)
        app.router.add_put("/adapters/{id:[a-z0-9-]+}", adapters.put)
        if spec.engine == "vllm" and spec.max_adapters:
            limits = vllm_limits(plan if isinstance(plan, VllmPlan) else None, spec.max_adapters)
            app.add_routes(VllmProxy(engine, adapters, spec.base_model, limits).routes())
            ports = Ports(engine=ports.agent, agent=ports.agent)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        failed_checks = 0
        while process.exitcode is None:  # `attempt.ports` is set once the replica is ready
            if await is_healthy(engine):
                failed_checks = 0
                attempt.progress()
                if not attempt.ports:
                    adapters.ignored_kinds = await check_engine(engine, str(url), spec)
                pinned_loads = adapters.maintain()
                if not attempt.ports:
                    if pinned_loads:
                        await asyncio.wait(pinned_loads, timeout=PINNED_SECONDS)
                    attempt.ports = ports
                    await asyncio.to_thread(attempt.send_heartbeat)
            elif attempt.ports:
                failed_checks += 1
                if failed_checks == MAX_FAILED_CHECKS:
                    log.error("The engine has stopped answering")
                    process.kill()
            await reserved.wait(CHECK_SECONDS if attempt.ports else 0.1)
        return process.exitcode


def _adapter_rewrites(spec: EngineSpec) -> list[Callable[[Path], None]]:
    """Return the functions that fit a downloaded adapter to the weights as vLLM holds them, in order."""
    if spec.engine != "vllm" or not spec.max_adapters:
        return []
    entry = spec.base_model
    folder = model_folder(entry)
    copy = partial(adapt_copies, copied_layers(folder))
    if not entry.serving_weights:
        return [copy]
    from tunery.engine.replica.rescaling import Rescaling  # it needs torch, which other agents do without

    return [Rescaling(folder, model_folder(entry.serving_weights)).apply, copy]


def _with_merged_weights(attempt: Attempt, spec: EngineSpec) -> EngineSpec:
    """Download a deployment's merged weights, if it has any, and return a spec that serves them as the base model."""
    if not spec.merge:
        return spec
    folder = Path.cwd() / "merged"
    for name in spec.merge.files:
        attempt.download(f"merged/{name}", folder / name)
        attempt.progress()
    return spec.model_copy(update={"base_model": spec.base_model.model_copy(update={"source": str(folder)})})


def serve(attempt: Attempt, reserved: ReservedProcess) -> tuple[str, Result | None]:
    """Run the replica until it fails. Return why, and the result to report unless it should simply be replaced."""
    try:
        status = asyncio.run(run(attempt, reserved))
    except GpuUnavailableError as error:  # another machine, or this one later, may have a GPU to use
        return str(error), None
    except DoesNotFitError as error:
        return _lasting(error.message)
    except WrongAnswerError as error:
        if error.status >= 500:  # the engine crashed on the request, which it may not do again
            raise
        return _lasting(str(error))
    except RefusedError as error:
        if error.detail.code != DATA_DAMAGED:
            raise
        return _lasting(error.detail.message)
    # What a ready engine printed may be old, and may quote a tenant's request.
    return explain_exit(status, [] if attempt.ports else reserved.last_output())


def _lasting(message: str) -> tuple[str, Result]:
    return message, Result(error=JobError(code=ENGINE_FAILED, message=message))


if __name__ == "__main__":
    engine_process = ReservedProcess()  # forked before the heartbeat thread and the signal handler exist
    # SIGTERM is ignored, so that the replica keeps answering until the control plane has drained it.
    signal.signal(signal.SIGTERM, lambda *_: None)
    this_attempt = Attempt()
    with reporting(this_attempt):
        reason, result = serve(this_attempt, engine_process)
    report(this_attempt, result)
    sys.exit(reason)
