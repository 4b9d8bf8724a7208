"""A real S3 server, SeaweedFS, on loopback."""

import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tests.support.server import eventually

WEED = Path(__file__).parents[2] / "infra/seaweedfs"
KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test-secret", "AWS_DEFAULT_REGION": "us-east-1"}


@contextmanager
def server(folder):
    """Yields the variables by which boto3 finds it."""
    folder.mkdir()
    with ExitStack() as held:
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        ports = {name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]
    command = [WEED, "server", f"-dir={folder}", *options, *(f"-{name}={port}" for name, port in ports.items())]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    client = boto3.Session(*list(KEYS.values())[:2]).client(
        "s3", "us-east-1", endpoint_url=url, config=Config(retries={"max_attempts": 0})
    )

    def answers():
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        with suppress(BotoCoreError, ClientError):
            return client.list_buckets()

    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env={**os.environ, **KEYS}, cwd=folder, stdout=log, stderr=log)
    try:
        eventually(answers, 120, "the S3 server's start")
        yield {**KEYS, "AWS_ENDPOINT_URL_S3": url}
    finally:
        process.kill()
        process.wait()
