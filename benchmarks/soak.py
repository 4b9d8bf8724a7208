"""Training, inference, imports and kills together. It fails if a resource grows or the ledger is wrong."""

import argparse
import itertools
import json
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from tests.support import tasks, tiny
from tests.support.server import Server
from tunery import APIError, UnreachableError

CLIENTS = 4
REQUESTS_FOR_A_KEY = 25
MAX_TOKENS = 12
RESTART_SECONDS = 120
EXPECTED = ("answers", "jobs", "imports", "servers killed", "engines killed", "runners killed")
METERS = {"input_tokens": "prompt_tokens", "output_tokens": "completion_tokens"}
# How far the last third's median may be above the middle third's: a factor, and then an amount.
SLACK = {
    "server MB": (1.02, 0),
    "threads": (1.1, 2),
    "open files": (1.1, 5),
    "engine MB": (1.005, 0),
    "disk MB": (1.1, 0.1),
}


@dataclass
class Seen:
    """What one key's client was told. A key is put aside once a request breaks, so it has at most one such."""

    tokens: Counter = field(default_factory=Counter)
    answered: int = 0
    broke: bool = False


class Soak:
    def __init__(self, server, entry, scratch, seconds):
        self.server, self.seconds, self.over = server, seconds, threading.Event()
        self.tenant, self.adapter = server.tenant(), tiny.save_adapter(entry, scratch / "adapter")
        server.operator.tenants.update(self.tenant.id, requests_per_minute=10**6, tokens_per_minute=10**9)
        self.jobs = {}
        self.models, self.seen, self.counts, self.samples = [tasks.MODEL], {}, Counter(), []

    def patiently(self, call, *given, **options):
        """Rides out the server's restart."""
        deadline = time.monotonic() + RESTART_SECONDS
        while time.monotonic() < deadline:
            with suppress(UnreachableError):
                return call(*given, **options)
        raise TimeoutError("the server did not come back")

    def ask(self, seed):
        draw = random.Random(seed)
        while not self.over.is_set():
            key = self.patiently(self.tenant.sdk.keys.create, "soak", scope="inference")
            seen = self.seen[key.id] = Seen()
            with self.server.client(key.api_key) as client:
                while seen.answered < REQUESTS_FOR_A_KEY and not seen.broke and not self.over.wait(0.1):
                    usage = _usage(client, draw.choice(self.models[-4:]), draw.random() < 0.5)
                    seen.broke, seen.answered = usage is None, seen.answered + bool(usage)
                    self.counts["refusals"] += usage == {}
                    seen.tokens.update({meter: usage[name] for meter, name in METERS.items() if usage})

    def train(self):
        while not self.over.is_set():
            job = self.patiently(tasks.start, self.tenant, max_steps=40, eval_interval=4, validation=tasks.rows(2))
            job = self.patiently(self.tenant.sdk.jobs.wait, job)
            assert [data["step"] for data in self.patiently(self.tenant.metrics, job)] == list(range(41))
            self.counts["jobs"] += 1
            self.jobs[job.id] = (job.spent_micros, job.finished_at - job.created_at)
            self.discard(self.tenant.sdk.models.delete, job.fine_tuned_model)
            for checkpoint in self.patiently(self.tenant.sdk.jobs.checkpoints, job):
                self.discard(self.tenant.sdk.models.delete, checkpoint.fine_tuned_model_checkpoint)
            for file in (job.training_file, job.validation_file):
                self.discard(self.tenant.sdk.files.delete, file)

    def upload(self):
        while not self.over.wait(2):
            self.models.append(self.patiently(self.tenant.sdk.adapters.upload, tasks.MODEL, self.adapter).model)
            self.counts["imports"] += 1
            if len(self.models) > 20:
                self.discard(self.tenant.sdk.models.delete, self.models.pop(1))

    def discard(self, delete, name):
        try:
            self.patiently(delete, name)
        except APIError as error:  # a delete that the kill cut off may have been done
            assert error.status == 404, error

    def kill(self):
        """After the first third only runners are killed, so that a leak in the others has time to show."""
        early = ["runner", "server", "engine", "runner"] * 3
        for victim in itertools.chain(early, itertools.cycle(["runner", None])):
            if self.over.wait(self.seconds / 40):
                return
            if victim == "server":
                self.server.stop(signal.SIGKILL)
                self.server.start()
                self.counts["servers killed"] += 1
            elif victim:
                for process in self.server.workloads(f"tunery.{victim}")[:1]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
                        self.counts[f"{victim}s killed"] += 1

    def watch(self):
        while not self.over.wait(2):
            with suppress(psutil.Error, OSError):
                server, sizes = psutil.Process(self.server.process.pid), Counter()
                for path in self.server.folder.rglob("*"):
                    sizes[path.name.startswith("tunery.db")] += path.stat().st_size * path.is_file() / 1e6
                engines = [each.memory_info().rss / 1e6 for each in self.server.workloads("tunery.engine")]
                sample = {"server MB": server.memory_info().rss / 1e6, "threads": server.num_threads()}
                sample |= {"open files": server.num_fds(), "engine MB": max(engines, default=0)}
                self.samples.append(sample | {"disk MB": sizes[False], "database MB": sizes[True]})

    def run(self):
        with ThreadPoolExecutor(CLIENTS + 4) as pool:
            work = [pool.submit(each) for each in (self.train, self.upload, self.kill, self.watch)]
            work += [pool.submit(self.ask, seed) for seed in range(CLIENTS)]
            wait(work, self.seconds, FIRST_EXCEPTION)
            self.over.set()
        for each in work:
            each.result()

    def growth(self):
        third = len(self.samples) // 3
        for name in self.samples[0]:
            first, middle, last = (
                statistics.median(each[name] for each in self.samples[at * third :][:third]) for at in range(3)
            )
            print(f"{name:<12} {first:8.1f} {middle:8.1f} {last:8.1f}")
            if name in SLACK and last > middle * SLACK[name][0] + SLACK[name][1]:
                yield f"{name} grew"

    def discrepancies(self):
        lines = self.tenant.sdk.usage.get(group_by=["key"]).data
        for job, (micros, seconds) in self.jobs.items():
            usage = self.tenant.sdk.usage.get(job_id=job)
            if usage.total_micros != micros or not 0 < sum(line.quantity for line in usage.data) <= seconds + 1:
                yield f"{job} showed {micros} micro-dollars after {seconds} seconds, and the ledger has {usage.data}"
        billed = Counter()
        for line in lines:
            billed[line.key_id, line.meter] += line.quantity
        for key, seen in self.seen.items():
            more = {meter: billed[key, meter] - seen.tokens[meter] for meter in METERS}
            self.counts.update(
                {"answers": seen.answered, "broken requests": seen.broke, "broken requests billed": any(more.values())}
            )
            room = {"input_tokens": 64, "output_tokens": MAX_TOKENS} if seen.broke else Counter()
            if any(not 0 <= more[meter] <= room[meter] for meter in METERS):
                yield f"{key} was billed {more} beyond what its client saw"


def _usage(client, model, stream):
    """None if the answer broke off, and empty if the request was refused, which must cost nothing."""
    body = {"model": model, "messages": tasks.rows(1)[0]["messages"], "max_tokens": MAX_TOKENS, "stream": stream}
    try:
        reply = client.post(
            "/v1/chat/completions", json=body | {"stream_options": {"include_usage": True} if stream else None}
        )
    except httpx.TransportError:
        return None
    assert reply.status_code in (200, 404, 502, 503), reply.text
    if reply.is_error:
        return {}
    texts = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")] if stream else [reply.text]
    return json.loads(texts[-1]).get("usage") if texts else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        entry = tiny.build(Path(scratch) / "tiny")
        with Server(Path(scratch) / "data", entry, max_loaded_adapters=3, rollout_days=0) as server:
            (soak := Soak(server, entry, Path(scratch), parser.parse_args().minutes * 60)).run()
            print("Medians of each third of the run")
            problems = [*soak.growth(), *soak.discrepancies()]
            problems += [f"there were no {name}" for name in EXPECTED if not soak.counts[name]]
    print(", ".join(f"{count:,} {name}" for name, count in sorted(soak.counts.items())))
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
