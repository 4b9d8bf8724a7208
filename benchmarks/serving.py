"""Measures latency through a whole server on SmolLM2-135M-Instruct, with the embedded engine.

Each comparison has several sides, such as a base model and an adapter. It sends one request at a time to each side in
turn, and prints the medians.
"""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from benchmarks.engine import ENTRY, prompt
from tests.support import tiny
from tests.support.server import Server
from tunery.weights import model_folder

# Numbers of adapters: how many a replica keeps loaded, and how many each of two servers is given.
LOADED = 8
FEW = 10
MANY = 1000


def token_times(http, model, seed, tokens):
    """Return the seconds from the request to each of its tokens."""
    body = {"model": model, "prompt": prompt(seed), "max_tokens": tokens, "temperature": 0, "stream": True}
    started = time.perf_counter()
    with http.stream("POST", "/v1/completions", json=body) as reply:
        return [time.perf_counter() - started for line in reply.raise_for_status().iter_lines() if '"text"' in line]


def compare(sides, rounds, tokens, measure):
    """Return a line with each side's median in milliseconds. A side is an HTTP client and a model.

    `measure` turns a request's token times into samples. The order of the sides changes with each round, and no prompt
    is sent twice.
    """
    samples = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: 1 if number % 2 else -1]:
            samples[name] += measure(token_times(*sides[name], f"{name}/{tokens}/{number}", tokens))
    first, *others = ((name, 1000 * statistics.median(seconds)) for name, seconds in samples.items())
    return f"{first[0]} {first[1]:.1f} ms" + "".join(
        f", {name} {ms:.1f} ms ({ms / first[1] - 1:+.1%})" for name, ms in others
    )


def gaps(times):
    return [end - start for start, end in itertools.pairwise(times)]


def adapter(folder, rank):
    local = ENTRY.model_copy(update={"source": str(model_folder(ENTRY))})
    return tiny.scale_adapter(tiny.save_adapter(local, folder, r=rank), 0.02)


def unlimited_tenant(server):
    tenant = server.tenant()
    server.operator.tenants.update(tenant.id, requests_per_minute=10**9, tokens_per_minute=10**9)
    return tenant


def gateway_and_merge(folder):
    with Server(folder / "merge") as server:
        tenant = unlimited_tenant(server)
        model = tenant.sdk.adapters.upload(ENTRY.id, adapter(folder / "rank-16", 16)).model
        merged = tenant.sdk.deployments.wait(tenant.sdk.deployments.create(model)).model
        token_times(tenant.http, model, "warm", 2)
        sides = {"base": (tenant.http, ENTRY.id), "merged": (tenant.http, merged), "adapter": (tenant.http, model)}
        print("Between tokens:", compare(sides, 40, 12, gaps))
        (engine,) = server.replica_processes(f"shared:{ENTRY.id}", "tunery.engine.server")
        key = {"Authorization": f"Bearer {server.engine_key(f'shared:{ENTRY.id}')}"}
        direct = httpx.Client(base_url=f"http://127.0.0.1:{engine.cmdline()[-1]}", headers=key)
        sides = {"engine": (direct, ENTRY.id), "gateway": (tenant.http, ENTRY.id)}
        print("To the first token:", compare(sides, 100, 1, lambda times: times[:1]))


def many_adapters(folder):
    adapter_folder = adapter(folder / "rank-2", 2)
    sides = {}
    with (
        # Forked workloads share pages, which a sum of their memory would count twice.
        Server(folder / "few", max_loaded_adapters=LOADED, fork_workloads=False) as few,
        Server(folder / "many", max_loaded_adapters=LOADED, fork_workloads=False) as many,
    ):
        for server, count in [(few, FEW), (many, MANY)]:
            tenant = unlimited_tenant(server)
            for _ in range(count):
                model = tenant.sdk.adapters.upload(ENTRY.id, adapter_folder).model
                tenant.http.post(
                    "/v1/completions", json={"model": model, "prompt": "a", "max_tokens": 1}
                ).raise_for_status()
            processes = [psutil.Process(server.process.pid), *server.workloads()]
            memory = sum(process.memory_info().rss for process in processes) / 2**20
            print(f"After using each of {count:,} adapters, the server and its replica hold {memory:,.0f} MB")
            sides[f"{count:,} adapters"] = (tenant.http, model)
        print("A warm request:", compare(sides, 40, 4, lambda times: times[-1:]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        gateway_and_merge(Path(scratch))
        many_adapters(Path(scratch))
