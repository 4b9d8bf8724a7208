"""A gateway's requests a second with 1,000 keys used evenly, beside its rate with one key, on each database.

Every key has rate limits and a monthly cap. The gateway has the first core to itself. An instant engine, the load and
PostgreSQL share the second. The last line for each database is how long a revocation by another server takes to hold.
"""

import asyncio
import itertools
import math
import os
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.gateway import raw_request
from benchmarks.instant_engine import read_message
from benchmarks.instant_server import INSTANT
from tests.support import postgres, tiny
from tests.support.server import Server
from tunery.accounts.tables import KeyRow
from tunery.core.database import Database

KEYS = 1000
CONCURRENCY = 32
SECONDS = 2
ROUNDS = 5
UNLIMITED = {"requests_per_minute": 10**9, "tokens_per_minute": 10**9}


async def rate(port, requests, seconds):
    """Send an iterator's requests until it or the time runs out, and return how many were answered each second."""
    started = time.perf_counter()

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        count = 0
        while time.perf_counter() - started < seconds and (request := next(requests, None)):
            writer.write(request)
            assert (head := await read_message(reader)).startswith(b"HTTP/1.1 200"), head
            count += 1
        writer.close()
        return count

    return sum(await asyncio.gather(*(client() for _ in range(CONCURRENCY)))) / (time.perf_counter() - started)


def new_keys(server, count):
    """Return so many keys of one new tenant."""
    tenant = server.operator.tenants.create("keys")
    server.operator.tenants.update(tenant.id, **UNLIMITED)
    body = {"name": "customer", "scope": "inference", "monthly_cap_micros": 10**12, **UNLIMITED}
    headers = {"Authorization": f"Bearer {tenant.api_key}"}
    return [server.admin.post("/v1/keys", json=body, headers=headers).raise_for_status().json() for _ in range(count)]


def seconds_to_revoke(server, database_url, key):
    with server.client(key["api_key"]) as client, closing(Database(database_url)) as db:
        client.get("/v1/models/none")
        with db.write() as session:
            session.get_one(KeyRow, key["id"]).revoked_at = time.time()
        started = time.perf_counter()
        while client.get("/v1/models/none").status_code != 401:
            time.sleep(0.005)
        return time.perf_counter() - started


def measure(name, database_url, folder, entry, cores):
    os.sched_setaffinity(0, {cores[0]})
    with Server(folder, entry, database_url=database_url, **INSTANT) as server:
        os.sched_setaffinity(0, {cores[1]})
        sides = {
            "one key": new_keys(server, 1),
            "1,000 keys of one tenant": new_keys(server, KEYS),
            "1,000 tenants' keys": [new_keys(server, 1)[0] for _ in range(KEYS)],
        }
        requests = {side: [raw_request(key["api_key"], entry.id) for key in keys] for side, keys in sides.items()}
        for side in sides:  # start the engine, and use each key once
            asyncio.run(rate(server.port, iter(requests[side]), math.inf))
        for process in server.workloads():
            os.sched_setaffinity(process.pid, {cores[1]})
        in_turn = {side: itertools.cycle(requests[side]) for side in sides}
        rates = {side: [] for side in sides}
        for side in [*sides] * ROUNDS:
            rates[side].append(asyncio.run(rate(server.port, in_turn[side], SECONDS)))
        medians = {side: statistics.median(each) for side, each in rates.items()}
        for side, median in medians.items():
            spread = f"from {min(rates[side]):,.0f} to {max(rates[side]):,.0f}"
            print(f"{name}, {side}: {median:,.0f} a second ({median / medians['one key']:.0%}), {spread}", flush=True)
        waits = [seconds_to_revoke(server, database_url, key) for key in sides["1,000 keys of one tenant"][:5]]
        print(f"{name}, the slowest of five revocations: {max(waits):.2f} s")


def main(folder):
    entry = tiny.build(folder / "model")
    cores = sorted(os.sched_getaffinity(0))[:2]
    measure("SQLite", f"sqlite:///{folder}/tunery.db", folder / "sqlite", entry, cores)
    with postgres.server() as running:
        measure("PostgreSQL", running.new_database(), folder / "postgres", entry, cores)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
