"""Loads on the shared engine: as many requests in progress as a tenant may have, each as costly as it may be."""

import asyncio
import itertools
import random
import threading
import time
from contextlib import contextmanager, suppress

import aiohttp

from benchmarks.neighbours.scene import Load
from tests.support import tiny
from tunery.serving.gateway.upstream import MAX_REQUESTS_PER_TENANT

KEYS = 8
ADAPTERS = 40  # more than an engine keeps loaded
SECONDS_TO_FILL = 5
_numbers = itertools.count()


def prompt(tokens):
    return random.choices(range(100, 20_000), k=tokens)


@contextmanager
def in_progress(scene, requests, make_body):
    """Keep so many completions in progress, spread over several keys, and abandon them on exit."""
    keys = [scene.noisy.sdk.keys.create("noise").api_key for _ in range(KEYS)]
    stopping = threading.Event()
    failures = []

    async def repeat(http, key):
        while True:
            body = {"model": scene.entry.id, **make_body()}
            async with http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"}) as reply:
                text = await reply.text()
            if reply.status == 429:
                await asyncio.sleep(1)
            elif not reply.ok:
                failures.append(text)
                return

    async def run():
        options = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(scene.server.url, **options) as http:
            loops = asyncio.gather(*(repeat(http, keys[number % len(keys)]) for number in range(requests)))
            await asyncio.to_thread(stopping.wait)
            loops.cancel()
            with suppress(asyncio.CancelledError):
                await loops

    thread = threading.Thread(target=asyncio.run, args=[run()])
    thread.start()
    try:
        time.sleep(SECONDS_TO_FILL)
        yield
    finally:
        stopping.set()
        thread.join()
        restart_engine(scene)
    assert not failures, failures[0]


def restart_engine(scene):
    """End the work on abandoned prompts, which would otherwise go on for minutes beside the next load."""
    for process in scene.server.replica_processes(f"shared:{scene.entry.id}", "tunery.engine.agent"):
        process.kill()


def long_prompts(scene):
    return in_progress(scene, 10, lambda: {"prompt": prompt(3900), "n": 16, "max_tokens": 100})


def many_prompts(scene):
    return in_progress(scene, 64, lambda: {"prompt": [prompt(1000) for _ in range(16)], "max_tokens": 100})


def long_answers(scene):
    """At this temperature the model all but never ends its answer."""
    body = {"n": 16, "max_tokens": 4000, "temperature": 2, "top_p": 0.99}
    return in_progress(scene, MAX_REQUESTS_PER_TENANT, lambda: {"prompt": prompt(8), **body})


def many_adapters(scene):
    folder = tiny.save_adapter(scene.entry, scene.folder / "adapter", r=16, init_lora_weights=True)
    models = itertools.cycle([scene.noisy.sdk.adapters.upload(scene.entry.id, folder).model for _ in range(ADAPTERS)])
    return in_progress(
        scene, MAX_REQUESTS_PER_TENANT, lambda: {"model": next(models), "prompt": prompt(8), "max_tokens": 4}
    )


def sixteen_tokens(scene):
    body = {"model": scene.entry.id, "prompt": f"{next(_numbers)}: 1, 2, 3, 4,", "max_tokens": 16, "temperature": 0}
    scene.quiet.http.post("/v1/completions", json=body, timeout=600).raise_for_status()


PROBES = {"Sixteen tokens": sixteen_tokens}
LOADS = [
    Load("Engine: ten long prompts with sixteen choices", long_prompts, PROBES),
    Load("Engine: sixteen prompts in each request", many_prompts, PROBES),
    Load("Engine: 256 long answers with sixteen choices", long_answers, PROBES),
    Load("Engine: 256 requests over forty adapters", many_adapters, PROBES),
]
