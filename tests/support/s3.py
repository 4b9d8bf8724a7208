"""A real S3 server, SeaweedFS."""

import os
import socket
import subprocess
import uuid
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.server import eventually

WEED = Path(__file__).parents[2] / "infra/seaweedfs"
KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_DEFAULT_REGION": "us-east-1"}


class S3:
    """`variables` are those by which boto3 finds it."""

    def __init__(self, folder, host):
        self.folder = folder
        folder.mkdir()
        with ExitStack() as held:
            names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
            ports = {name: held.enter_context(socket.create_server((host, 0))).getsockname()[1] for name in names}
        options = [
            f"-ip={host}",
            f"-ip.bind={host}",
            "-s3",
            "-s3.port.iceberg=0",
            "-master.volumeSizeLimitMB=64",
            "-volume.max=200",
        ]
        self._command = [
            WEED,
            "server",
            f"-dir={folder}",
            *options,
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        self.variables = {**KEYS, "AWS_ENDPOINT_URL_S3": f"http://{host}:{ports['s3.port']}"}
        self.client = boto3.Session(*list(KEYS.values())[:2]).client(
            "s3",
            "us-east-1",
            endpoint_url=self.variables["AWS_ENDPOINT_URL_S3"],
            config=Config(retries={"max_attempts": 0}),
        )

    def start(self):
        def answers():
            assert self._process.poll() is None, (self.folder / "log").read_text()[-2000:]
            with suppress(BotoCoreError, ClientError):
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket="tunery")
                return self.client.put_object(Bucket="tunery", Key="ready", Body=b"yes")

        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                self._command, env={**os.environ, **KEYS}, cwd=self.folder, stdout=log, stderr=log
            )
        eventually(answers, 120, "the S3 server's start")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def new_url(self):
        return f"s3://tunery/{uuid.uuid4().hex}"


@contextmanager
def server(folder, host="127.0.0.1"):
    running = S3(folder, host)
    try:
        running.start()
        yield running
    finally:
        running.stop()
