"""Starts sandboxes in a tenant's pod, from any server, waiting for the pod if the tenant has none."""

import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress

from tunery.core import attempts
from tunery.core.blobs import chunks
from tunery.core.leases import repeating, wake
from tunery.core.platform import Platform
from tunery.core.slow_work import Work
from tunery.core.tables import AttemptRow
from tunery.graders.sandbox.link import Link
from tunery.graders.sandbox.process import SandboxUnavailableError
from tunery.graders.sandbox.remote import RemoteSandbox
from tunery.graders.types import CodeKind
from tunery.grading.pods.tables import SandboxPodRow
from tunery.grading.saved import bundles
from tunery.schemas.sandbox_pods import SandboxRequest

# A request renews its need of the pod while it lasts. So the pod stays for 90 to 120 seconds after its last use, which
# keeps a tenant's next try quick.
NEED_SECONDS = 120.0
RENEW_SECONDS = 30.0
WAIT_SECONDS = 300.0
POLL_SECONDS = 0.1
CONNECT_SECONDS = 2.0


class PodSandboxes:
    """The `Sandboxes` of one request, which run in its tenant's pod. The pod is asked for only if one is started."""

    def __init__(self, platform: Platform, tenant_id: str, work: Work) -> None:
        self._platform = platform
        self._tenant_id = tenant_id
        self._row_id = f"sandboxes-{tenant_id}"
        self._work = work
        self._renewing: ExitStack | None = None
        self._renewed_at = 0.0

    def start(self, kind: CodeKind, bundle: str | None) -> RemoteSandbox:
        if not self._renewing:
            self._need_pod()
            self._renewing = ExitStack()
            self._renewing.enter_context(repeating("sandbox-pod", self._renew))
        deadline = time.monotonic() + WAIT_SECONDS
        while True:
            self._work.check()
            pod = self._current_pod()
            if pod and pod.serving:
                with suppress(OSError):  # the pod has been lost, which the reconciler will notice
                    return self._start_in(pod, kind, bundle)
            if time.monotonic() > deadline:
                reason = pod.waiting_for if pod and pod.waiting_for else "its start"
                raise SandboxUnavailableError(
                    f"The pod for your code waited {WAIT_SECONDS:g} seconds for {reason}. Try again later."
                )
            time.sleep(POLL_SECONDS)

    def close(self) -> None:
        if self._renewing:
            self._renewing.close()

    def _start_in(self, pod: AttemptRow, kind: CodeKind, bundle: str | None) -> RemoteSandbox:
        connection = socket.create_connection((pod.host, pod.engine_port or 0), CONNECT_SECONDS)
        request = SandboxRequest(key=pod.engine_key or "", kind=kind, bundle=bundle)
        return RemoteSandbox(Link(connection, self._work.check), request, self._read_bundle)

    def _read_bundle(self, bundle: str) -> Iterator[bytes]:
        return chunks(self._platform.blobs.open(bundles.blob_key(self._tenant_id, bundle)))

    def _current_pod(self) -> AttemptRow | None:
        """Return the attempt of the tenant's pod, if there is one yet. Raise if the pod could not start."""
        with self._platform.db.read() as session:
            if error := session.get_one(SandboxPodRow, self._row_id).error:
                raise SandboxUnavailableError(f"The pod for your code failed, because {error}. Tell the operator.")
            return attempts.current(session, self._row_id)

    def _renew(self) -> float:
        """Renew the need if that is due, and return the seconds until it next is."""
        if time.monotonic() >= self._renewed_at + RENEW_SECONDS:
            self._need_pod()
        return self._renewed_at + RENEW_SECONDS - time.monotonic()

    def _need_pod(self) -> None:
        with self._platform.db.write() as session:
            row = session.get(SandboxPodRow, self._row_id, with_for_update=True)
            row = row or SandboxPodRow(id=self._row_id, tenant_id=self._tenant_id)
            row.needed_until = time.time() + NEED_SECONDS
            row.error = None
            wake(row)
            session.add(row)
        self._renewed_at = time.monotonic()
