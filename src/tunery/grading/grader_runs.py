"""Runs a grader during an API request, outside any job: to validate it, try it on one answer, or audit it.

A tenant's code runs in a sandbox, which is a confined child process of the API server.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import IO

from tunery.accounts.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scratch import ScratchFolders
from tunery.graders.sandbox.process import SandboxUnavailableError
from tunery.graders.sandbox.self_test import choose_confinement
from tunery.graders.scorers import needs_sandbox, open_scorer
from tunery.graders.types import Answer, Host
from tunery.grading.judges.calls import CallSender
from tunery.grading.saved import bundles, pinning
from tunery.schemas.calls import Call, CallReply
from tunery.schemas.environments import AnyEnvironment
from tunery.schemas.grader_runs import GraderErrors, GraderRun, GraderRunMetadata
from tunery.schemas.graders import DEFAULT_TIMEOUT_SECONDS, AnyGrader, GraderRunRequest
from tunery.schemas.saved import Bundle

# A little under the ten minutes after which clients give up.
MAX_REQUEST_SECONDS = 540


class GraderRuns:
    """Holds what the API needs to run graders: scratch folders, and the sender of their calls. A server has one."""

    calls: CallSender  # the app sets this once its event loop is running

    def __init__(self, platform: Platform) -> None:
        self.platform = platform
        self.scratch = ScratchFolders(platform)

    @cached_property
    def confined(self) -> bool:
        """Whether sandboxes are confined on this machine. Raises if they cannot be and the operator requires it."""
        return choose_confinement(self.scratch.root, self.platform.settings.allow_unconfined_graders)

    def validate(self, caller: Caller, grader: AnyGrader, aliases: bool = True) -> AnyGrader:
        """Pin the grader (see `pinning.pin`), check that its code loads, and return the pinned grader."""
        pinned = pinning.pin(self.platform, caller, grader, aliases)
        with self.host(caller, pinned) as host, open_scorer(pinned, host):
            return pinned

    def run(self, caller: Caller, request: GraderRunRequest) -> GraderRun:
        """Score one answer, and report the result in the format of OpenAI's grader runs."""
        grader = pinning.pin(self.platform, caller, request.grader)
        with self.host(caller, grader) as host, open_scorer(grader, host) as scorer:
            started = time.monotonic()
            (reply,) = scorer.score([Answer(request.model_sample)], request.item or {})
            seconds = time.monotonic() - started
        errors: dict[str, object] = {"unresponsive_reward_error": reply.timed_out}
        if reply.error:
            errors[reply.error_kind] = True
            if f"{reply.error_kind}_details" in GraderErrors.model_fields:
                errors[f"{reply.error_kind}_details"] = reply.error
        metadata = GraderRunMetadata(
            name=grader.name,
            type=grader.type,
            execution_time=seconds,
            errors=GraderErrors.model_validate(errors),
            output=reply.output,
            error=reply.error,
            reasoning=reply.reasoning,
            scores={name: score for name, score in reply.parts.items() if score is not None},
            token_usage=sum(reply.judge_tokens.values()) if reply.judge_tokens else None,
            sampled_model_name=next(iter(reply.judge_tokens), None),
        )
        return GraderRun(
            reward=0.0 if reply.error else reply.value,
            metadata=metadata,
            sub_rewards=reply.parts,
            model_grader_token_usage_per_model={
                model: {"total_tokens": tokens} for model, tokens in reply.judge_tokens.items()
            },
        )

    def add_bundle(self, tenant_id: str, content: IO[bytes]) -> Bundle:
        with self.scratch.borrow(tenant_id) as folder:
            return bundles.create_bundle(self.platform, tenant_id, content, folder)

    @contextmanager
    def host(
        self,
        caller: Caller,
        grader: AnyGrader,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
        environment: AnyEnvironment | None = None,
    ) -> Iterator[Host]:
        """Yield what the grader needs from the server: a scratch folder, a way to send calls, and its bundles."""

        def send_call(call: Call) -> CallReply:
            return self.calls.send_from_thread(caller, call)

        def download_bundle(folder: Path, bundle_id: str) -> Path:
            return self.scratch.download(bundles.blob_key(caller.tenant_id, bundle_id), folder / bundle_id)

        with self.scratch.borrow(caller.tenant_id) as folder:
            try:
                confined = self.confined if needs_sandbox(grader, environments=[environment]) else True
                yield Host(folder, confined, timeout, send_call, cache(partial(download_bundle, folder)))
            except SandboxUnavailableError as error:
                raise ApiError(503, str(error), code="sandbox_unavailable") from None


class Deadline:
    """Ends a long request before its client gives up, so that the client gets an error with `advice` in it."""

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._expires_at = time.monotonic() + MAX_REQUEST_SECONDS

    def check(self) -> None:
        """Raise 400 if the deadline has passed."""
        if time.monotonic() > self._expires_at:
            raise ApiError(
                400, f"This took more than {MAX_REQUEST_SECONDS} seconds. {self._advice}", "grader", "timeout"
            )
