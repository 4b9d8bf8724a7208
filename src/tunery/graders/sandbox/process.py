"""The parent's side of the sandbox: starts a worker process, sends it requests, and enforces its limits.

The worker runs a tenant's code, so nothing that it sends back is trusted.
"""

import os
import selectors
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, cast

import psutil
from pydantic import BaseModel, Field, ValidationError
from pydantic_core import to_json

from tunery.graders.sandbox import scratch
from tunery.graders.types import CodeKind, Reply
from tunery.schemas.graders import MAX_PARTS

MEMORY_BYTES = 2 * 1024**3
MAX_THREADS = 32
MAX_OUTPUT_BYTES = 4096
MAX_REPLY_BYTES = 256 * 1024
START_SECONDS = 30.0
CHECK_INTERVAL_SECONDS = 0.02
# Without these variables, numerical libraries would start a thread, with its buffers, for each core.
ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class SandboxUnavailableError(Exception):
    """This machine cannot confine a grader."""


class _WorkerReply(BaseModel):
    """One reply from the worker."""

    value: float | None = None
    error: str | None = None
    text: str = ""
    functions: dict[str, list[float | None]] = Field({}, max_length=MAX_PARTS)


class Sandbox:
    """One worker process, with a scratch folder under `parent`. The worker dies with the thread that started it.

    It may also read the folder `readable`. After each call, `functions` holds the scores that each reward function
    gave, and `text` holds an environment's reply. During a call, `watch` is given the worker's pid at short intervals.
    If it raises, the worker is killed.
    """

    def __init__(
        self,
        parent: Path,
        confined: bool,
        readable: Path | None = None,
        kind: CodeKind = "grader",
        watch: Callable[[int], None] = lambda _: None,
    ) -> None:
        self._kind = kind
        self._watch = watch
        self.readable = readable
        self.text = ""
        self.functions: dict[str, list[float | None]] = {}
        self._scratch = Path(tempfile.mkdtemp(prefix="grader-", dir=parent))
        self._replies, reply_end = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-B", "-u", "-X", "utf8", "-m", f"tunery.{kind}s.worker", str(reply_end)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[reply_end],
            cwd=self._scratch,
            # Libraries ask for the user's home and name, and a pod's user id has no account to give them.
            env=ENVIRONMENT | {"HOME": str(self._scratch.absolute()), "USER": "tunery"},
        )
        os.close(reply_end)
        self._requests = cast(IO[bytes], self._process.stdin).fileno()
        self._output = cast(IO[bytes], self._process.stdout).fileno()
        os.set_blocking(self._requests, False)
        self.alive = True
        limits = {"memory_bytes": MEMORY_BYTES, "file_bytes": scratch.MAX_BYTES, "readable": readable}
        started = self.call(limits if confined else None, START_SECONDS)
        if started.error:
            self.close()
            raise SandboxUnavailableError(f"{started.output}\n{started.error}".strip().splitlines()[-1])

    def call(self, request: object, timeout: float) -> Reply:
        """Send one request and return its reply. A worker that exceeds a limit or breaks the protocol is killed."""
        return self.call_with_json(to_json(request), timeout)

    def call_with_json(self, request: bytes, timeout: float) -> Reply:
        """Do as `call` does, with a request that is already one line of JSON."""
        output = bytearray()
        self._process.send_signal(signal.SIGCONT)
        try:
            line = _WorkerReply.model_validate_json(self._exchange(request + b"\n", timeout, output))
            # The worker is frozen between calls, so that a thread left running can do nothing while it is unwatched.
            self._process.send_signal(signal.SIGSTOP)
            self._check_limits()
        except TimeoutError:
            error = f"The {self._kind} ran for more than {timeout:g} seconds and was stopped."
            return self._kill_with_error(error, output, timed_out=True)
        except _LimitError as limit:
            return self._kill_with_error(f"The {self._kind} {limit} and was stopped.", output)
        except (EOFError, BrokenPipeError, ValidationError):
            return self._kill_with_error(f"The {self._kind}'s process crashed, exited or wrote over its reply.", output)
        except BaseException:
            self.close()
            raise
        self.functions = line.functions
        self.text = line.text
        return Reply(line.value, line.error, _printed_text(output))

    def close(self) -> None:
        if self.alive:
            self.alive = False
            with self._process:
                self._process.kill()
            os.close(self._replies)
            scratch.remove_tree(self._scratch)

    def _kill_with_error(self, error: str, output: bytearray, timed_out: bool = False) -> Reply:
        self.close()
        return Reply(None, error, _printed_text(output), timed_out)

    def _exchange(self, request: bytes, timeout: float, output: bytearray) -> bytes:
        """Write the request and read the reply, checking limits meanwhile. What the worker prints goes to `output`."""
        self._watch(self._process.pid)
        unsent = memoryview(request)
        reply = b""
        now = time.monotonic()
        deadline = now + timeout
        next_check = now + CHECK_INTERVAL_SECONDS
        with selectors.DefaultSelector() as selector:
            selector.register(self._requests, selectors.EVENT_WRITE)
            selector.register(self._replies, selectors.EVENT_READ)
            selector.register(self._output, selectors.EVENT_READ)
            while not reply.endswith(b"\n"):
                ready = {key.fd for key, _ in selector.select(CHECK_INTERVAL_SECONDS)}
                if self._requests in ready:
                    unsent = unsent[os.write(self._requests, unsent) :]
                    if not unsent:
                        selector.unregister(self._requests)
                if self._replies in ready:
                    chunk = os.read(self._replies, MAX_REPLY_BYTES)
                    reply += chunk
                    if not chunk:
                        raise EOFError
                    if len(reply) > MAX_REPLY_BYTES:
                        raise _LimitError(f"replied with more than {MAX_REPLY_BYTES // 1024} kB")
                # Output is read after the reply, so that everything printed before the reply is there to be read.
                if self._output in {key.fd for key, _ in selector.select(0)}:
                    printed = os.read(self._output, 65536)
                    if not printed:
                        selector.unregister(self._output)
                    output += printed[: MAX_OUTPUT_BYTES + 1 - len(output)]
                now = time.monotonic()
                if now > next_check and not reply.endswith(b"\n"):
                    self._watch(self._process.pid)
                    self._check_limits()
                    next_check = now + CHECK_INTERVAL_SECONDS
                    if now > deadline:
                        raise TimeoutError
        return reply

    def _check_limits(self) -> None:
        """Raise _LimitError if the worker has too many threads or files, or EOFError if it has exited."""
        try:
            process = psutil.Process(self._process.pid)
            threads = process.num_threads()
            status = process.status()
        except psutil.NoSuchProcess:
            raise EOFError from None
        if status == psutil.STATUS_ZOMBIE:  # its main thread has ended; others may live on, unseen in /proc
            raise EOFError
        if threads > MAX_THREADS:
            raise _LimitError(f"started more than {MAX_THREADS} threads")
        if problem := scratch.overuse(self._scratch, self._process.pid):
            raise _LimitError(problem)


class _LimitError(Exception):
    """The worker exceeded a limit. The message continues the sentence "The grader ..."."""


def _printed_text(output: bytearray) -> str:
    text = output[:MAX_OUTPUT_BYTES].decode(errors="replace")
    return f"{text}\n[output cut]\n" if len(output) > MAX_OUTPUT_BYTES else text
