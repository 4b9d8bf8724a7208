"""The client that a workload uses to talk to the control plane, which is the API server.

A workload is a process that the control plane starts to train, merge or serve. An attempt is one run of a workload, and
a retry is a new attempt. Each attempt gets a token that opens only its own routes under /internal/attempts. Through
those routes the workload reads its spec and inputs, uploads its outputs and sends heartbeats. It has no other link to
the control plane.
"""

import asyncio
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import NoReturn, Protocol, TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from tunery.schemas.attempts import (
    HEARTBEAT_SECONDS,
    PATIENCE_VARIABLE,
    TOKEN_VARIABLE,
    URL_VARIABLE,
    Heartbeat,
    HeartbeatReply,
    PoolReport,
    Ports,
)
from tunery.schemas.base import ErrorDetail, ErrorReply
from tunery.schemas.calls import CALL_SECONDS, CALL_TRIES, Call, CallBody, CallReply
from tunery.schemas.models import MAX_RANK
from tunery.schemas.pool_layouts import PoolLayout

log = logging.getLogger(__name__)
Spec = TypeVar("Spec", bound=BaseModel)

# How long a request is retried. This outlasts a restart of the server, yet a server that is gone for good leaves no
# workload running for long.
PATIENCE_SECONDS = float(os.environ.get(PATIENCE_VARIABLE, 60))
# How long a request is retried while the server answers 503, because its database or blob store is down.
OUTAGE_SECONDS = 900.0
# The codes of the 503s with which the server asks a workload to wait, for as long as it takes.
WAIT_CODES = ("disk_full", "billing_unavailable")
UPLOAD_SECONDS = 600.0  # the reply waits until gigabytes are stored
FETCH_PAUSES = (0.25, 1.0, 2.0)  # the seconds between the tries of a `fetch`
FETCH_SILENCE_SECONDS = 20.0


class ReportingPool(Protocol):
    """A replica of a training pool, as its heartbeats see it."""

    def report(self) -> PoolReport: ...

    def drop(self, adapter_ids: list[str]) -> None:
        """Forget the adapters of runners that have ended."""


class Attempt:
    """The client for this process's attempt.

    Creating it starts a thread that sends heartbeats, unless `with_heartbeats` is false. It ends the whole process if
    the attempt is cancelled or superseded, or if the control plane stays unreachable.
    """

    def __init__(self, with_heartbeats: bool = True) -> None:
        logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
        self.ports: Ports | None = None  # a replica sets this once it is ready
        self.adapters: list[str] = []  # the ids of the adapters that a replica has loaded
        self.pinned: list[str] = []  # the ids of the adapters that a replica must keep loaded
        self.max_rank = MAX_RANK  # the highest rank that a replica has room for
        self.pool: ReportingPool | None = None  # a replica of a training pool sets this
        self.layout: PoolLayout | None = None  # and this, if it has several GPUs
        self.pausing = False  # whether the control plane has asked the job to pause
        self.preempted = threading.Event()  # set once a runner's machine, or its pool's, is being taken back
        self.unbilled = False  # true while the workload waits for its training pool, or for an upload
        self.started = time.monotonic()
        self._progress = 0
        self._retrying_threads: set[int] = set()  # the time that they spend retrying is not billed
        self._http = httpx.Client(
            base_url=os.environ[URL_VARIABLE],
            headers={"Authorization": f"Bearer {os.environ.pop(TOKEN_VARIABLE)}"},
            timeout=30,
            # A heartbeat must never queue behind a job's calls, which have limits of their own.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
            trust_env=False,
            verify=not os.environ[URL_VARIABLE].startswith("http://"),  # loading certificates slows each start
        )
        if with_heartbeats:
            self.start_heartbeats()

    def start_heartbeats(self) -> None:
        """Send the first heartbeat, and start the thread that sends the others."""
        self.send_heartbeat()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def progress(self) -> None:
        """Record that work is getting done. A job that sends heartbeats without progress is taken to be hung."""
        self._progress += 1

    @contextmanager
    def not_billed(self) -> Iterator[None]:
        """Keep the block's time off the tenant's bill. A heartbeat at each end marks the period exactly."""
        self.send_heartbeat()
        self.unbilled = True
        yield
        self.start_billing()

    def start_billing(self) -> None:
        """Bill the time from now on. A heartbeat goes first, since each one covers all the time since the last."""
        self.send_heartbeat()
        self.unbilled = False

    def send_heartbeat(self) -> None:
        """Send one heartbeat, and act on the control plane's reply."""
        beat = Heartbeat(
            progress=self._progress,
            held_up=self.unbilled or bool(self._retrying_threads - {threading.get_ident()}),
            ports=self.ports,
            adapters=self.adapters,
            max_rank=self.max_rank,
            pool=self.pool.report().model_copy(update={"layout": self.layout}) if self.pool else None,
        )
        reply = HeartbeatReply.model_validate_json(self.post("heartbeat", beat).content)
        self.pinned = reply.pinned
        if self.pool:
            self.pool.drop(reply.ended)
        self.pausing = "pause" in reply.commands
        if "preempt" in reply.commands:
            self.preempted.set()
        if "cancel" in reply.commands:
            _exit_process("the job was cancelled")

    def spec(self, kind: type[Spec]) -> Spec:
        """Fetch the description of the work that this attempt must do."""
        return kind.model_validate_json(self.get("spec"))

    def get(self, route: str) -> bytes:
        return self._send(lambda: self._http.get(route)).content

    def post(self, route: str, body: BaseModel, timeout: float = 30) -> httpx.Response:
        content = body.model_dump_json()
        headers = {"Content-Type": "application/json"}
        return self._send(lambda: self._http.post(route, content=content, headers=headers, timeout=timeout))

    def call(self, call: Call, step: int | None = None) -> CallReply:
        """Have the control plane call a model or a service. With its retries, this can take minutes."""
        response = self.post("calls", CallBody(call=call, step=step), CALL_TRIES * (CALL_SECONDS + 30))
        self.progress()
        return CallReply.model_validate_json(response.content)

    def websocket(self, route: str) -> tuple[str, dict[str, str]]:
        """Return the URL and the headers with which to open a WebSocket to one of the attempt's routes."""
        url = str(self._http.base_url.join(route)).replace("http", "ws", 1)
        return url, {"Authorization": self._http.headers["Authorization"]}

    def download(self, name: str, path: Path) -> Path:
        def request() -> httpx.Response:
            with self._http.stream("GET", f"inputs/{name}") as response, path.open("wb") as file:
                file.writelines(response.iter_bytes() if response.is_success else [response.read()])
            return response

        path.parent.mkdir(parents=True, exist_ok=True)
        self._send(request)
        return path

    async def fetch(self, name: str, path: Path) -> None:
        """Download an input that the workload can do without. Unlike `download`, this soon gives up and ends nothing.

        Raise `RefusedError` for a 4xx status, and `httpx.HTTPError` if the control plane fails or falls silent.
        """
        path.parent.mkdir(parents=True, exist_ok=True)
        for pause in FETCH_PAUSES:
            try:
                return await self._fetch_once(name, path)
            except httpx.ReadTimeout:
                raise
            except httpx.HTTPError:
                await asyncio.sleep(pause)
        return await self._fetch_once(name, path)

    def upload(self, name: str, path: Path) -> None:
        def request() -> httpx.Response:
            with path.open("rb") as file:
                return self._http.put(f"outputs/{name}", content=file, timeout=UPLOAD_SECONDS)

        self._send(request)

    @cached_property
    def _async_http(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self._http.base_url,
            headers=self._http.headers,
            timeout=FETCH_SILENCE_SECONDS,
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    async def _fetch_once(self, name: str, path: Path) -> None:
        async with self._async_http.stream("GET", f"inputs/{name}") as response:
            if response.is_client_error:
                await response.aread()
                raise RefusedError(response)
            response.raise_for_status()
            with path.open("wb") as file:
                async for chunk in response.aiter_bytes():
                    file.write(chunk)

    def _send_heartbeats(self) -> None:
        try:
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                self.send_heartbeat()
        except Exception as error:
            _exit_process(f"a heartbeat was refused: {error}")

    def _send(self, request: Callable[[], httpx.Response]) -> httpx.Response:
        """Send a request, and retry after network and server errors. Every route is safe to repeat.

        Raise `RefusedError` for a 4xx status. End the process if the token is refused or the retries run out of time.
        """
        failing_since = None
        delay = 0.1
        while True:
            retry_seconds = PATIENCE_SECONDS
            try:
                response = request()
            except httpx.TransportError as error:
                problem = repr(error)
            else:
                if response.status_code == httpx.codes.UNAUTHORIZED:
                    _exit_process("this attempt has ended or was superseded")
                if not response.is_server_error:
                    self._retrying_threads.discard(threading.get_ident())
                if response.is_success:
                    return response
                problem = f"{response.status_code} {response.text[:500]}"
                if response.is_client_error:
                    raise RefusedError(response)
                if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
                    retry_seconds = max(retry_seconds, OUTAGE_SECONDS)
                    if any(f'"code":"{code}"' in response.text for code in WAIT_CODES):
                        failing_since = None
                        self.progress()  # so that the wait is not taken for a hang
            self._retrying_threads.add(threading.get_ident())
            failing_since = failing_since or time.monotonic()
            if time.monotonic() - failing_since > retry_seconds:
                _exit_process(f"the control plane cannot be reached: {problem}")
            delay = min(2 * delay, 1.0)
            time.sleep(delay)


class RefusedError(Exception):
    """The control plane answered a request with a 4xx status. `detail` is the error that it gave, if any."""

    def __init__(self, response: httpx.Response) -> None:
        super().__init__(f"{response.status_code} {response.text[:500]}")
        self.status = response.status_code
        self.route = response.url.path.partition("/attempts/")[2].partition("/")[2]  # such as "checkpoints"
        self.by_control_plane = True
        try:
            self.detail = ErrorReply.model_validate_json(response.content).error
        except ValidationError:  # the reply came from a proxy
            self.by_control_plane = False
            self.detail = ErrorDetail(message=str(self), type="invalid_request_error")


def _exit_process(reason: str) -> NoReturn:
    log.warning("Stopping: %s", reason)
    if os.getpgrp() == os.getpid():
        # This also kills children, such as an engine or a grader's worker. A pod's first process is spared by the
        # kernel, so if it has no children the call finds nothing to kill.
        with suppress(ProcessLookupError):
            os.killpg(os.getpid(), signal.SIGKILL)
    os._exit(1)
