"""Tries a grader outside any job, in a sandbox that is a child of the API."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from tunery.core.errors import ApiError
from tunery.core.settings import Settings
from tunery.graders.probes import choose_confinement
from tunery.graders.python import Grader, check_syntax
from tunery.graders.sandbox import SandboxUnavailableError
from tunery.graders.scratch import remove_tree
from tunery.schemas.graders import (
    DEFAULT_TIMEOUT_SECONDS,
    GraderErrors,
    GraderRun,
    GraderRunMetadata,
    GraderRunRequest,
    PythonGrader,
)

MAX_AT_ONCE = 8
MAX_AT_ONCE_PER_TENANT = 4


class GraderRuns:
    def __init__(self, settings: Settings) -> None:
        self._allow_unconfined = settings.allow_unconfined_graders
        self._folder = settings.data_dir / "graders"
        remove_tree(self._folder)
        self._folder.mkdir()
        self._running: Counter[str] = Counter()
        self._lock = threading.Lock()

    @cached_property
    def confined(self) -> bool:
        return choose_confinement(self._folder, self._allow_unconfined)

    def validate(self, tenant_id: str, grader: PythonGrader) -> None:
        with self._open(tenant_id, grader):
            pass

    def run(self, tenant_id: str, request: GraderRunRequest) -> GraderRun:
        with self._open(tenant_id, request.grader) as grader:
            started = time.monotonic()
            reply = grader.grade(request.model_sample, request.item or {})
            seconds = time.monotonic() - started
        errors = GraderErrors(
            python_grader_runtime_error=bool(reply.error),
            python_grader_runtime_error_details=reply.error,
            unresponsive_reward_error=reply.timed_out,
        )
        metadata = GraderRunMetadata(
            name=request.grader.name, type="python", execution_time=seconds, errors=errors, output=reply.output
        )
        return GraderRun(reward=0.0 if reply.error else reply.value, metadata=metadata)

    @contextmanager
    def _open(self, tenant_id: str, source: PythonGrader) -> Iterator[Grader]:
        check_syntax(source)
        with self._lock:
            if self._running[tenant_id] >= MAX_AT_ONCE_PER_TENANT or self._running.total() >= MAX_AT_ONCE:
                raise ApiError(429, "Too many graders are being tried at once. Try again shortly.", retry_after=1)
            self._running[tenant_id] += 1
        try:
            with Grader(source, DEFAULT_TIMEOUT_SECONDS, self._folder, self.confined) as grader:
                grader.check()
                yield grader
        except SandboxUnavailableError as error:
            raise ApiError(503, str(error), code="sandbox_unavailable") from None
        finally:
            with self._lock:
                self._running -= Counter([tenant_id])
