"""A real `tunery serve`, and the clients of one tenant on it."""

import glob
import json
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass

import httpx
import openai
import psutil

from tunery import Tunery

ADMIN_KEY = "test-admin-key"


def eventually(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {seconds} seconds"
        time.sleep(0.05)
    return value


@dataclass
class Tenant:
    id: str
    key: str
    key_id: str
    sdk: Tunery
    openai: openai.OpenAI
    http: httpx.Client

    def used(self, meter, **filters):
        return sum(line.quantity for line in self.sdk.usage.get(**filters).data if line.meter == meter)

    def metrics(self, job):
        return [event.data for event in self.sdk.jobs.events(job) if event.type == "metrics"]


class Server:
    def __init__(self, folder, *models, launcher=("-m", "tunery"), port=0, **settings):
        self.launcher = launcher
        self.folder = folder
        self.port = port
        self.environment = {
            **{name: value for name, value in os.environ.items() if not name.startswith("TUNERY_")},
            "TUNERY_ADMIN_KEY": ADMIN_KEY,
            **{f"TUNERY_{name.upper()}": str(value) for name, value in settings.items()},
        }
        self.start()
        self.admin = self.client(ADMIN_KEY)
        self.operator = Tunery(base_url=self.url, api_key=ADMIN_KEY)
        for entry in models:
            self.add_untried(entry)

    def add_untried(self, entry):
        """Add a model without its trial, which takes seconds. `operator.models.add` runs the trial."""
        body = entry.model_dump(exclude_defaults=True) | {"skip_trial": True}
        self.admin.post("/v1/admin/models", json=body).raise_for_status()

    def start(self):
        command = [sys.executable, *self.launcher, "serve", "--port", str(self.port), "--data-dir", self.folder]
        self.process = subprocess.Popen(command, env=self.environment, stdout=subprocess.PIPE, text=True)
        self.url = self.process.stdout.readline().split()[-1]
        self.port = int(self.url.rpartition(":")[2])
        httpx.get(f"{self.url}/healthz", timeout=30).raise_for_status()

    def stop(self, with_signal=signal.SIGTERM):
        self.process.send_signal(with_signal)
        self.process.communicate(timeout=30)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.stop()
        _, left = psutil.wait_procs(self.workloads(), timeout=10)
        left = set(left) & set(self.workloads())
        for process in left:
            process.kill()
        assert not left, "the server left processes behind"

    def client(self, key):
        return httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=120)

    @contextmanager
    def unanswered(self, key, path, body):
        """Post a request from a client that reads no reply, and that leaves when the block ends."""
        content = json.dumps(body)
        headers = f"Host: a\r\nAuthorization: Bearer {key}\r\nContent-Type: application/json"
        with socket.create_connection(("127.0.0.1", self.port)) as connection:
            connection.sendall(
                f"POST {path} HTTP/1.1\r\n{headers}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode()
            )
            yield

    def tenant(self, name="acme"):
        made = self.admin.post("/v1/admin/tenants", json={"name": name}).raise_for_status().json()
        return self.clients(made["id"], made["api_key"], made["api_key_id"])

    def clients(self, tenant_id, key, key_id):
        stock = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key)
        return Tenant(tenant_id, key, key_id, Tunery(base_url=self.url, api_key=key), stock, self.client(key))

    def blobs(self, tenant_id, pattern):
        """A tenant's stored files that match a pattern. Path.glob would raise if a folder were deleted under it."""
        folder = self.folder / "blobs/tenants" / tenant_id
        return glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=True)  # noqa: PTH207

    def pool(self, pool_id):
        return next(pool for pool in self.operator.pools.list() if pool.id == pool_id)

    def replica_processes(self, pool_id, module=""):
        ids = [replica.id for replica in self.pool(pool_id).replicas]
        return [process for each in ids for process in self.workloads(module, attempt=each)]

    def engine_key(self, pool_id):
        """The key of the pool's one replica, from a server that uses SQLite."""
        with closing(sqlite3.connect(f"{self.folder}/tunery.db")) as database:
            query = "SELECT engine_key FROM attempts WHERE owner_id = ? AND ended_at IS NULL"
            ((key,),) = database.execute(query, [pool_id])
        return key

    def workloads(self, module="", attempt=""):
        """The live processes that work in this server's data folder, whoever their parent is now.

        `module` keeps those with that text in their command line, and `attempt` those with it in their folder's path.
        """
        found, commands = [], {}
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                folder, command = process.cwd(), " ".join(process.cmdline())
                ours = folder.startswith(f"{self.folder}/") and process.status() != psutil.STATUS_ZOMBIE
                if ours and attempt in folder and module in command:
                    found.append((process, process.ppid()))
                    commands[process.pid] = command
        if not module:
            return [process for process, _ in found]
        # A forked child shows its parent's command line until it runs its own program, so it is left out.
        return [process for process, parent in found if commands.get(parent) != commands[process.pid]]
