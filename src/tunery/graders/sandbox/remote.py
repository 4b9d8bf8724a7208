"""The API's side of a sandbox that runs in a pod. `pod_server` is the other side, and nothing it sends is trusted."""

from collections.abc import Callable, Iterable
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import to_json

from tunery.graders.sandbox.link import Link
from tunery.graders.sandbox.process import MAX_REPLY_BYTES, SandboxUnavailableError
from tunery.graders.types import Reply
from tunery.schemas.sandbox_pods import SandboxReply, SandboxRequest, SandboxStatus

# How long the pod may take to greet, and to answer beyond a call's own time limit.
SLACK_SECONDS = 30.0
START_SECONDS = 300.0  # a large bundle is unpacked in this time
MAX_MESSAGE_BYTES = 8 * MAX_REPLY_BYTES
POD_LOST = "The pod that ran your code was stopped, by the cluster or for lack of memory. Try again."


class RemoteSandbox:
    """A sandbox in a pod, which is used just as a `process.Sandbox` is."""

    def __init__(self, link: Link, request: SandboxRequest, read_bundle: Callable[[str], Iterable[bytes]]) -> None:
        """Start the sandbox. Raise OSError if the pod did not take the request, so that another may be tried."""
        self._link = link
        self.alive = True
        self.is_waiting = False  # the pod does not say
        self.text = ""
        try:
            link.send(request.model_dump_json().encode(), SLACK_SECONDS)
            link.receive(0, SLACK_SECONDS)  # the pod accepts the key with an empty message
            self.readable = self._await_start(request.bundle, read_bundle)
        except BaseException:
            self.close()
            raise

    def call(self, request: object, timeout: float) -> Reply:
        try:
            self._link.send(to_json(timeout), SLACK_SECONDS)
            self._link.send(to_json(request), SLACK_SECONDS)
            reply = SandboxReply.model_validate_json(self._link.receive(MAX_MESSAGE_BYTES, timeout + SLACK_SECONDS))
        except (OSError, ValidationError):
            raise SandboxUnavailableError(POD_LOST) from None
        if not reply.alive:
            self.close()
        self.text = reply.text
        return Reply(reply.value, reply.error, reply.output, reply.timed_out)

    def close(self) -> None:
        self.alive = False
        self._link.close()

    def _await_start(self, bundle: str | None, read_bundle: Callable[[str], Iterable[bytes]]) -> Path | None:
        """Send the bundle if the pod lacks it, and return its folder there once the sandbox has started."""
        try:
            status = self._status()
            if bundle and status.state == "needs_bundle":
                for chunk in read_bundle(bundle):
                    self._link.send(chunk, SLACK_SECONDS)
                self._link.send(b"", SLACK_SECONDS)
                status = self._status()
        except (OSError, ValidationError):
            raise SandboxUnavailableError(POD_LOST) from None
        if status.state != "started":
            raise SandboxUnavailableError(status.error)
        return status.readable

    def _status(self) -> SandboxStatus:
        return SandboxStatus.model_validate_json(self._link.receive(MAX_MESSAGE_BYTES, START_SECONDS))
