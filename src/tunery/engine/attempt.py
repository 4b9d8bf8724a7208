"""A workload's only link to the control plane: its attempt's routes, opened by its attempt's token."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn, TypeVar

import httpx
from pydantic import BaseModel

from tunery.schemas.attempts import (
    HEARTBEAT_SECONDS,
    PATIENCE_VARIABLE,
    TOKEN_VARIABLE,
    URL_VARIABLE,
    Heartbeat,
    HeartbeatReply,
    Ports,
)
from tunery.schemas.calls import CALL_SECONDS, CALL_TRIES, Call, CallBody, CallReply

log = logging.getLogger(__name__)
Spec = TypeVar("Spec", bound=BaseModel)

# Long enough for the server to restart; short enough that a server which is gone leaves nothing running.
PATIENCE_SECONDS = float(os.environ.get(PATIENCE_VARIABLE, 60))
# For a server that answers, but whose database or blob store is down.
OUTAGE_SECONDS = 900.0
UPLOAD_SECONDS = 600.0  # the reply waits until gigabytes are stored


class Attempt:
    """Beats from the moment it is made, and ends the process when the control plane no longer wants it."""

    def __init__(self) -> None:
        logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
        self.ports: Ports | None = None
        self.adapters: list[str] = []  # those that a replica has loaded
        self.pinned: list[str] = []  # those that it is told to keep
        self.pausing = False
        self.unbilled = False  # while it makes up for a fault of ours
        self.started = time.monotonic()
        self._progress = 0
        self._held_up: set[int] = set()  # the threads whose requests are being repeated
        self._http = httpx.Client(
            base_url=os.environ[URL_VARIABLE],
            headers={"Authorization": f"Bearer {os.environ.pop(TOKEN_VARIABLE)}"},
            timeout=30,
            trust_env=False,
        )
        self.beat()
        threading.Thread(target=self._keep_beating, daemon=True).start()

    def progress(self) -> None:
        """Say that work is getting done. A job that beats without this is taken to be hung."""
        self._progress += 1

    @contextmanager
    def not_billed(self) -> Iterator[None]:
        """Keep the block's time off the tenant's bill. The heartbeats at its ends mark it exactly."""
        self.beat()
        self.unbilled = True
        yield
        self.beat()
        self.unbilled = False

    def beat(self) -> None:
        beat = Heartbeat(
            progress=self._progress,
            held_up=self.unbilled or bool(self._held_up - {threading.get_ident()}),
            ports=self.ports,
            adapters=self.adapters,
        )
        reply = HeartbeatReply.model_validate_json(self.post("heartbeat", beat).content)
        self.pinned, self.pausing = reply.pinned, "pause" in reply.commands
        if "cancel" in reply.commands:
            _end("the job was cancelled")

    def spec(self, kind: type[Spec]) -> Spec:
        return kind.model_validate_json(self.get("spec"))

    def get(self, route: str) -> bytes:
        return self._send(lambda: self._http.get(route)).content

    def post(self, route: str, body: BaseModel, timeout: float = 30) -> httpx.Response:
        content, headers = body.model_dump_json(), {"Content-Type": "application/json"}
        return self._send(lambda: self._http.post(route, content=content, headers=headers, timeout=timeout))

    def call(self, call: Call) -> CallReply:
        """Have the control plane ask a model or a service. Its retries can take minutes."""
        response = self.post("calls", CallBody(call=call), CALL_TRIES * (CALL_SECONDS + 30))
        self.progress()
        return CallReply.model_validate_json(response.content)

    def download(self, name: str, path: Path) -> Path:
        def request() -> httpx.Response:
            with self._http.stream("GET", f"inputs/{name}") as response, path.open("wb") as file:
                file.writelines(response.iter_bytes() if response.is_success else [response.read()])
            return response

        path.parent.mkdir(parents=True, exist_ok=True)
        self._send(request)
        return path

    def upload(self, name: str, path: Path) -> None:
        def request() -> httpx.Response:
            with path.open("rb") as file:
                return self._http.put(f"outputs/{name}", content=file, timeout=UPLOAD_SECONDS)

        self._send(request)

    def _keep_beating(self) -> None:
        try:
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                self.beat()
        except Exception as error:
            _end(f"a heartbeat was refused: {error}")

    def _send(self, request: Callable[[], httpx.Response]) -> httpx.Response:
        """Every route is safe to repeat, so this rides out a restart of the server."""
        since, delay = None, 0.1
        while True:
            patience = PATIENCE_SECONDS
            try:
                response = request()
            except httpx.TransportError as error:
                problem = repr(error)
            else:
                if response.status_code == httpx.codes.UNAUTHORIZED:
                    _end("this attempt has ended or was superseded")
                if not response.is_server_error:
                    self._held_up.discard(threading.get_ident())
                if response.is_success:
                    return response
                problem = f"{response.status_code} {response.text[:500]}"
                if response.is_client_error:
                    raise RefusedError(problem)
                if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
                    patience = max(patience, OUTAGE_SECONDS)
            self._held_up.add(threading.get_ident())
            if time.monotonic() - (since := since or time.monotonic()) > patience:
                _end(f"the control plane cannot be reached: {problem}")
            time.sleep(delay := min(2 * delay, 1.0))


class RefusedError(Exception):
    """The control plane understood a request and said no."""


def _end(reason: str) -> NoReturn:
    log.warning("Stopping: %s", reason)
    if os.getpgrp() == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)  # takes an engine or a grader's worker along
    os._exit(1)
