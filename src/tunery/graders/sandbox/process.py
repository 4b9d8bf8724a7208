"""The parent's side of the sandbox: starts a worker process, sends it requests, and enforces its limits.

The worker runs a tenant's code, so nothing that it sends back is trusted.
"""

import os
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, cast

import psutil
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json, to_json

from tunery.graders.refusals import MAX_REFUSALS, refusal_lines
from tunery.graders.sandbox import scratch, startup
from tunery.graders.sandbox.children import Child, Children
from tunery.graders.sandbox.limits import MEMORY_BYTES, LimitError, Limits
from tunery.graders.sandbox.loading import PACKAGES
from tunery.graders.sandbox.machine import running_threads
from tunery.graders.sandbox.priority import pass_on_priority
from tunery.graders.types import CodeKind, Reply

if TYPE_CHECKING:
    from tunery.graders.sandbox.supervisor import Supervisor

MAX_OUTPUT_BYTES = 4096
MAX_REPLY_BYTES = 256 * 1024
START_SECONDS = 30.0
CHECK_INTERVAL_SECONDS = 0.02
# A worker's environment variables. `_environment` fills in the braces.
ENVIRONMENT = {
    # Numerical libraries would otherwise start a thread or a process, with its buffers, for each core.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
    "JOBLIB_MULTIPROCESSING": "0",
    # Libraries ask for the user's home and name, and a pod's user id has no account to give them.
    "HOME": "{scratch}",
    "USER": "tunery",
    "TMPDIR": "{scratch}",
    # The rest are for the worker's children.
    "PATH": "{python}:/usr/bin:/bin",
    "PYTHONPATH": "{modules}",
    "PYTHONNOUSERSITE": "1",
    "TUNERY_SCRATCH": "{scratch}",
}
_LOAD_CALL = 2  # the first call confines the worker, and the second loads the code
_MAX_KEPT_ZOMBIES = 128  # an environment's worker that has collected more is replaced


class SandboxUnavailableError(Exception):
    """This machine cannot confine a grader."""


class _WorkerReply(BaseModel):
    """One reply from the worker."""

    value: float | None = None
    error: str | None = None
    text: str = ""


class Sandbox:
    """One worker process, with a scratch folder under `parent`. The worker dies with the thread that started it.

    It may also read the folder `readable`. After each call, `text` holds the JSON that reward functions or an
    environment replied with. During a call, `watch` is given the worker's pid at short intervals.
    If it raises, the worker is killed.

    The worker's children end with the sample or the episode that started them. A grader's worker that leaves any ends
    with them, so `alive` can turn False after a call that succeeded.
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
        self._scratch = Path(tempfile.mkdtemp(prefix="grader-", dir=parent)).resolve()
        # A child could open a pipe of the worker's again, through /proc, and forge a reply. It cannot open a socket.
        self._connection, worker_end = socket.socketpair()
        with worker_end:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-I",
                    "-B",
                    "-u",
                    "-X",
                    "utf8",
                    "-m",
                    f"tunery.{kind}s.worker",
                    str(worker_end.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[worker_end.fileno()],
                cwd=self._scratch,
                env=_environment(self._scratch, readable, confined),
            )
        self._connection.setblocking(False)
        self._output = cast(IO[bytes], self._process.stdout).fileno()
        self._children = Children(self._process.pid)
        self._limits = Limits(self._process.pid, self._scratch)
        self._supervisor: Supervisor | None = None
        self._calls = 0
        self._episodes: dict[int, str | None] = {}  # by pid, the episode that each child belongs to
        self._refused: list[str] = []  # during this call
        self._refused_on_load: list[str] = []  # these may spoil any sample, so every reply repeats them
        # How often the worker was checked during a call, and how many threads were found computing in all.
        self._checks = 1
        self._running_threads = 1
        self.is_waiting = False  # whether nothing was computing at the latest check of the latest call
        self.alive = True
        limits = {"memory_bytes": MEMORY_BYTES, "file_bytes": scratch.MAX_BYTES, "readable": readable}
        started = self.call(limits if confined else None, START_SECONDS)
        if started.error:
            self.close()
            raise SandboxUnavailableError(f"{started.output}\n{started.error}".strip().splitlines()[-1])

    @property
    def allows_children(self) -> bool:
        """Whether a confined worker may start processes, which needs the kernel to let this one supervise it."""
        return self._supervisor is not None

    @property
    def cores_used(self) -> float:
        """How many cores the code keeps busy during a call, on average. It starts at 1, and nears 0 if the code waits.

        Loading does not count, and nor does a call that ends before its first check.
        """
        return self._running_threads / self._checks

    @property
    def memory_bytes(self) -> int:
        """The memory that the worker holds now, without its children's."""
        with suppress(psutil.Error):
            return int(psutil.Process(self._process.pid).memory_info().rss) if self.alive else 0
        return 0

    def call(self, request: object, timeout: float) -> Reply:
        """Send one request and return its reply. A worker that exceeds a limit or breaks the protocol is killed."""
        return self.call_with_json(to_json(request), timeout)

    def call_with_json(self, request: bytes, timeout: float) -> Reply:
        """Do as `call` does, with a request that is already one line of JSON."""
        output = bytearray()
        self._calls += 1
        self.is_waiting = False
        self._children.send_signal(signal.SIGCONT)
        try:
            line = _WorkerReply.model_validate_json(self._exchange(request + b"\n", timeout, output))
            # Everything is frozen between calls, so that what was left running can do nothing while it is unwatched.
            self._freeze()
            children = self._children.find()
            self._limits.check([child for child in children if child.alive])
            reply = self._reported(Reply(line.value, line.error), output)
            self._end_leftovers(children, request)
        except TimeoutError:
            error = f"The {self._kind} ran for more than {timeout:g} seconds and was stopped."
            return self._kill_with_error(error, output, timed_out=True)
        except LimitError as limit:
            return self._kill_with_error(f"The {self._kind} {limit} and was stopped.", output)
        except (EOFError, BrokenPipeError, ValidationError):
            return self._kill_with_error(f"The {self._kind}'s process crashed, exited or wrote over its reply.", output)
        except BaseException:
            self.close()
            raise
        self.text = line.text
        return reply

    def close(self) -> None:
        if self.alive:
            self.alive = False
            with self._process:
                self._children.kill_all()
            self._connection.close()
            if self._supervisor:
                self._supervisor.close()
            scratch.remove_tree(self._scratch)

    def _freeze(self) -> None:
        if not self._children.freeze():
            raise LimitError("left processes that would not pause")

    def _end_leftovers(self, children: list[Child], request: bytes) -> None:
        """Kill the children that are left, if this request was the last of their sample or episode."""
        if not children:
            self._episodes.clear()
        elif self._kind == "environment":
            self._end_episodes_children(children, from_json(request))
        elif self._calls > _LOAD_CALL:
            # A pool whose processes were killed would hang or fail from then on. The next worker starts a new one.
            self.close()

    def _end_episodes_children(self, children: list[Child], request: dict[str, Any]) -> None:
        episode = request.get("episode")
        self._episodes = _episodes_of(children, self._episodes, episode)
        if episode is None or request["action"] == "finish":
            self._children.kill([child for child in children if self._episodes[child.pid] == episode])
            self._freeze()  # the kernel wakes a stopped group whose last parent outside the group has died
            if len(children) > _MAX_KEPT_ZOMBIES:
                self.close()

    def _kill_with_error(self, error: str, output: bytearray, timed_out: bool = False) -> Reply:
        reply = self._reported(Reply(None, error, timed_out=timed_out), output)
        self.close()
        return reply

    def _note_refusal(self, refusal: str) -> None:
        if refusal not in self._refused and len(self._refused) < MAX_REFUSALS:
            self._refused.append(refusal)

    def _reported(self, reply: Reply, output: bytearray) -> Reply:
        """Return the reply with its `output`: a line for each refusal, and then what the code printed."""
        refused = [*self._refused_on_load, *self._refused, *scratch.take_refusals(self._scratch)]
        self._refused.clear()
        if self._calls == _LOAD_CALL and reply.error:  # only the error is shown when code cannot be loaded
            reply = replace(reply, error=f"{reply.error}\n{refusal_lines(refused)}".rstrip())
            refused = []
        elif self._calls == _LOAD_CALL and self._kind == "grader":
            self._refused_on_load = refused
            refused = []
        text = output[:MAX_OUTPUT_BYTES].decode(errors="replace")
        cut = "\n[output cut]\n" if len(output) > MAX_OUTPUT_BYTES else ""
        return replace(reply, output=refusal_lines(refused) + text + cut)

    def _exchange(self, request: bytes, timeout: float, output: bytearray) -> bytes:
        """Write the request and read the reply, checking limits meanwhile. What the worker prints goes to `output`."""
        self._watch(self._process.pid)
        unsent = memoryview(request)
        reply = b""
        now = time.monotonic()
        deadline = now + timeout
        next_check = now + CHECK_INTERVAL_SECONDS
        with selectors.DefaultSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ | selectors.EVENT_WRITE)
            selector.register(self._output, selectors.EVENT_READ)
            if self._supervisor:
                selector.register(self._supervisor, selectors.EVENT_READ)
            while not reply.endswith(b"\n"):
                ready = {key.fileobj: events for key, events in selector.select(CHECK_INTERVAL_SECONDS)}
                if self._supervisor and self._supervisor in ready:
                    self._supervisor.answer()
                if ready.get(self._connection, 0) & selectors.EVENT_WRITE:
                    unsent = unsent[self._connection.send(unsent) :]
                    if not unsent:
                        selector.modify(self._connection, selectors.EVENT_READ)
                if ready.get(self._connection, 0) & selectors.EVENT_READ:
                    reply += self._receive()
                    if len(reply) > MAX_REPLY_BYTES:
                        raise LimitError(f"replied with more than {MAX_REPLY_BYTES // 1024} kB")
                # Output is read after the reply, so that everything printed before the reply is there to be read.
                if self._output in {key.fd for key, _ in selector.select(0)}:
                    printed = os.read(self._output, 65536)
                    if not printed:
                        selector.unregister(self._output)
                    output += printed[: MAX_OUTPUT_BYTES + 1 - len(output)]
                now = time.monotonic()
                if now > next_check and not reply.endswith(b"\n"):
                    self._check_while_running(selector)
                    next_check = time.monotonic() + CHECK_INTERVAL_SECONDS
                    if now > deadline:
                        raise TimeoutError
        return reply

    def _receive(self) -> bytes:
        """Read part of a reply. With its first reply, a confined worker sends the descriptor for supervising it."""
        try:
            chunk, descriptors, _, _ = socket.recv_fds(self._connection, MAX_REPLY_BYTES, int(self._calls == 1))
        except ConnectionResetError:
            raise EOFError from None
        if not chunk:
            raise EOFError
        if descriptors:
            # These can be imported only on Linux.
            from tunery.graders.sandbox.reports import Reports
            from tunery.graders.sandbox.supervisor import Supervisor

            reports = Reports(self._scratch, self.readable)
            self._supervisor = Supervisor(descriptors[0], self._children, reports, self._note_refusal)
        return chunk

    def _check_while_running(self, selector: selectors.BaseSelector) -> None:
        children = [child for child in self._children.find() if child.alive]
        self._watch(self._process.pid)
        pids = [child.pid for child in children]
        pass_on_priority(self._process.pid, pids)
        # Code that waits only for this process, to take its reply or to allow a system call, counts as computing.
        running = sum(map(running_threads, [self._process.pid, *pids])) or int(bool(selector.select(0)))
        self.is_waiting = not running
        if self._calls > _LOAD_CALL:
            self._running_threads += running
            self._checks += 1
        self._limits.check(children)


def _episodes_of(children: list[Child], known: dict[int, str | None], current: str | None) -> dict[int, str | None]:
    """Return each child's episode by its pid. `known` is the last result, and `current` the episode that was called.

    Every episode's children run during any call, so a new child belongs with its parent or its group's leader.
    """
    episodes = {child.pid: known[child.pid] for child in children if child.pid in known}
    for child in sorted(children, key=lambda child: (child.started, child.pid)):
        episodes.setdefault(child.pid, episodes.get(child.parent, episodes.get(child.group, current)))
    return episodes


def _environment(folder: Path, readable: Path | None, confined: bool) -> dict[str, str]:
    """Return the environment variables of a worker whose scratch folder is `folder`."""
    bundle = [readable, readable / PACKAGES] if readable else []
    modules = os.pathsep.join(map(str, [startup.PYTHON_PATH, *bundle] if confined else bundle))
    values = {"scratch": folder, "modules": modules, "python": Path(sys.executable).parent}
    return {name: value.format(**values) for name, value in ENVIRONMENT.items()}
