"""A real PostgreSQL server."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psycopg

PROGRAM = Path(__file__).parents[2] / "infra/postgres"


class Postgres:
    def __init__(self, folder, host, durable):
        self.folder, self.host, self.durable = folder, host, durable
        with socket.create_server((host, 0)) as held:
            self.port = held.getsockname()[1]
        self._run("initdb", "--username=tunery", "--encoding=UTF8", "--no-sync", "--auth=trust")
        with (folder / "pg_hba.conf").open("a") as rules:
            rules.write("host all all 0.0.0.0/0 trust\n")
        self.start()

    def start(self):
        options = f"-h {self.host} -p {self.port} -k {self.folder} -N 300 -c fsync={self.durable}"
        self._run("pg_ctl", "start", "--wait", "--log", self.folder / "log", "--options", options)

    def stop(self):
        """As a crash would, with no checkpoint."""
        self._run("pg_ctl", "stop", "--mode=immediate")

    def new_database(self, like="template1"):
        name, server = f"test_{uuid.uuid4().hex}", f"postgresql://tunery@{self.host}:{self.port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name} TEMPLATE {like}")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        subprocess.run([PROGRAM, program, *arguments, "-D", self.folder], check=True, stdout=subprocess.DEVNULL)


@contextmanager
def server(host="127.0.0.1", durable=True):
    # Not in pytest's folder, which its user could not enter.
    with tempfile.TemporaryDirectory() as folder:
        if not os.geteuid():
            subprocess.run([PROGRAM, "--install"], check=True)
            shutil.chown(folder, "postgres")
        running = Postgres(Path(folder), host, durable)
        try:
            yield running
        finally:
            running.stop()
