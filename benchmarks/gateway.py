"""Requests a second through `tunery serve`, with keys and metering, beside a bare FastAPI + aiohttp pass-through.

Both stand before the same instant engine. Each has the first core to itself; the engine and the load share the second.
"""

import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp
import uvicorn
from fastapi import FastAPI, Request, Response

from benchmarks.instant_engine import read_message
from benchmarks.instant_server import INSTANT, engine_port
from tests.support import tiny
from tests.support.server import Server

ROUTE = "/v1/chat/completions"
SECONDS, ROUNDS, TENANTS = 3, 15, 4
CASES = [(2, 32), (2, 256), (512, 256)]  # the tokens in each answer, and the concurrent requests


def serve_bare(descriptor, port):
    @asynccontextmanager
    async def lifespan(app):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as app.state.http:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post(ROUTE)
    async def relay(request: Request):
        async with app.state.http.post(f"http://127.0.0.1:{port}{ROUTE}", data=await request.body()) as reply:
            return Response(await reply.read(), media_type="application/json")

    uvicorn.Server(uvicorn.Config(app, log_level="error")).run([socket.socket(fileno=int(descriptor))])


async def load(port, requests, concurrency):
    """Send requests for SECONDS, and return how many were answered and how long that took."""
    started = time.perf_counter()

    async def client(request):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        count = 0
        while time.perf_counter() - started < SECONDS:
            writer.write(request)
            assert (head := await read_message(reader)).startswith(b"HTTP/1.1 200"), head
            count += 1
        writer.close()
        return count

    counts = await asyncio.gather(*(client(requests[n % len(requests)]) for n in range(concurrency)))
    return sum(counts), time.perf_counter() - started


def raw_request(key, model, tokens=2):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": tokens})
    headers = f"Host: a\r\nAuthorization: Bearer {key}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
    return f"POST {ROUTE} HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode()


def compare(server, entry, bare_port, tenants):
    metered = sum(tenant.used("output_tokens") for tenant in tenants)
    for tokens, concurrency in CASES:
        requests = [raw_request(tenant.key, entry.id, tokens) for tenant in tenants]
        rates = {bare_port: [], server.port: []}
        for port in [*rates] * ROUNDS:
            count, seconds = asyncio.run(load(port, requests, concurrency))
            rates[port].append(count / seconds)
            metered += count * tokens if port == server.port else 0
        bare, ours = (statistics.median(each) for each in rates.values())
        case = f"{tokens} tokens, concurrency {concurrency}"
        print(f"{case}: bare {bare:,.0f} a second, Tunery {ours:,.0f} ({ours / bare:.0%})", flush=True)
    assert sum(tenant.used("output_tokens") for tenant in tenants) == metered


def main(folder):
    entry = tiny.build(folder / "model")
    first, second = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {first})
    with Server(folder / "data", entry, **INSTANT) as server:
        tenants = [server.tenant() for _ in range(TENANTS)]
        for tenant in tenants:
            server.operator.tenants.update(tenant.id, requests_per_minute=10**9, tokens_per_minute=10**9)
        tenants[0].sdk.chat(entry.id, "Start the engine.")
        port = engine_port(server.process.pid)
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            command = [sys.executable, "-m", "benchmarks.gateway", str(listener.fileno()), port]
            with subprocess.Popen(command, pass_fds=[listener.fileno()]) as bare:
                for pid in (0, *(process.pid for process in server.workloads())):
                    os.sched_setaffinity(pid, {second})
                try:
                    compare(server, entry, listener.getsockname()[1], tenants)
                finally:
                    bare.terminate()


if __name__ == "__main__":
    if sys.argv[1:]:
        serve_bare(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
