"""The server's side of `tunery.runner.fork_server`, which starts workloads with their libraries already imported."""

import json
import select
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

IMPORT_SECONDS = 300.0  # from a cold network disk
REPLY_SECONDS = 10.0


class ForkServerError(Exception):
    """The fork server has ended, or did not answer in time."""


class ForkServer:
    """A child process that imports `modules` once, and then forks a workload on each request.

    By default it imports all that a workload needs. Call `wait_until_ready` before `start`.
    """

    def __init__(self, environment: Mapping[str, str], modules: Sequence[str] = ()) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "tunery.runner.fork_server", *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # if an import fails, the workload starts without forking and reports it
            cwd="/",
            env=environment,
            start_new_session=True,
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._lock = threading.Lock()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def wait_until_ready(self) -> None:
        self._read_reply(IMPORT_SECONDS)

    def start(self, command: Sequence[str], folder: Path, log: Path, environment: Mapping[str, str]) -> int:
        """Fork a process for a `python ... -m module arguments` command, and return its id. `ps` shows the command."""
        module, *arguments = command[command.index("-m") + 1 :]
        workload = {
            "title": " ".join(command),
            "folder": str(folder),
            "log": str(log),
            "module": module,
            "arguments": arguments,
            "environment": dict(environment),
        }
        return self._request({"start": workload})

    def reap(self, pid: int) -> int | None:
        """Return an ended process's exit status, or None if the fork server ended first. It can be read once."""
        try:
            return self._request({"reap": pid})
        except ForkServerError:
            return None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with suppress(BrokenPipeError):
            self._requests.close()

    def _request(self, request: object) -> int:
        with self._lock:
            try:
                self._requests.write(json.dumps(request).encode() + b"\n")
                self._requests.flush()
            except (BrokenPipeError, ValueError):
                raise ForkServerError("it has ended") from None
            return self._read_reply(REPLY_SECONDS)

    def _read_reply(self, seconds: float) -> int:
        readable, _, _ = select.select([self._replies], [], [], seconds)
        line = self._replies.readline() if readable else b""
        if not line:
            self.close()
            raise ForkServerError("it has ended" if readable else f"it did not answer within {seconds:g} seconds")
        return int(line)
