"""Creates a job, refusing at once what can be refused without reading a file or running tenant code.

The rest is checked by the job's first workload (`tunery.runner.admission`), which is not billed.
"""

import secrets
import time
from typing import Any

from sqlalchemy import func
from sqlmodel import Session, col, select

from tunery.accounts.callers import Caller
from tunery.billing import caps
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.core.scope import owned
from tunery.schemas.hyperparameters import EXTERNAL, MAX_GROUP_SIZE, SUPERVISED, Hyperparameters, recipe_defaults
from tunery.schemas.jobs import Job, JobRequest
from tunery.serving.models import Target, callable_target
from tunery.trainer_jobs.jobs import events, tasks
from tunery.trainer_jobs.jobs.references import UNFINISHED
from tunery.trainer_jobs.jobs.service import describe
from tunery.trainer_jobs.jobs.tables import JobMetadataRow, JobRow

RETRY_WINDOW_SECONDS = 900
SUPERVISED_PACE = 5  # times the catalog's learning rate, since its gradients are far less noisy than a reward's
_ONLY = {"supervised": ("a supervised job", SUPERVISED), "external": ("a trainer", EXTERNAL)}


def create_job(
    platform: Platform,
    caller: Caller,
    request: JobRequest,
    idempotency_key: str | None,
    is_retry: bool,
    forked_from: str | None = None,
) -> Job:
    """`is_retry` is for OpenAI's clients, which repeat a slow or failed create with no idempotency key."""
    pinned = tasks.pinned(platform, caller, request)
    job_id, request_hash = new_id("ftjob-"), digest(request.model_dump_json(exclude_unset=True))
    tenant_id = caller.tenant_id
    with platform.db.write() as session:
        earlier = idempotency.replay(session, JobRow, tenant_id, idempotency_key, request_hash, job_id)
        if is_retry and not idempotency_key:
            earlier = _recent_twin(session, tenant_id, request_hash)
        if earlier:
            return describe(session, earlier)

        target = callable_target(platform, session, caller, request.model)
        catalog.require_offered(session, target.base_model_id)
        tasks.files(session, tenant_id, request)
        hyperparameters = settle_hyperparameters(request, target)
        capacity.plan_job(platform.settings, target.base, hyperparameters, request.method.type)  # or it cannot fit
        require_room_for_a_job(platform, session, caller)
        job = JobRow(
            id=job_id,
            tenant_id=tenant_id,
            key_id=caller.key_id,
            request_hash=request_hash,
            model=request.model,
            base_model_id=target.base_model_id,
            start_adapter_id=target.adapter.id if target.adapter else None,
            training_file_id=request.training_file,
            validation_file_id=pinned[0].validation_file if pinned else request.validation_file,
            suffix=request.suffix,
            seed=secrets.randbits(31) if request.seed is None else request.seed,
            **tasks.columns(pinned),
            forked_from=forked_from,
            budget_micros=request.budget_micros,
            hyperparameters=hyperparameters.model_dump(include=None if pinned else set(SUPERVISED)),
            waiting_since=time.time(),
            next_run_at=time.time(),
        )
        session.add(job)
        session.flush()
        tasks.hold_inputs(session, job)
        session.add_all(JobMetadataRow(job_id=job_id, key=k, value=v) for k, v in (request.metadata or {}).items())
        events.say(session, job, f"Created {job_id}. Checking the files{' and the grader' * bool(pinned)}.")
        for name in ("eval_samples", "reasoning_effort"):
            if getattr(hyperparameters, name) != getattr(Hyperparameters(), name):
                events.say(session, job, f"{name} is accepted for OpenAI's clients but has no effect.", "warn")
        return describe(session, job)


def settle_hyperparameters(request: JobRequest, target: Target) -> Hyperparameters:
    given = {
        **(request.hyperparameters or Hyperparameters()).model_dump(exclude_unset=True),
        **request.method.hyperparameters.model_dump(exclude_unset=True),
    }
    if any(task.environment for task in request.tasks):
        catalog.require_tools(target.base, "environment")
    return settle(given, target, request.method.type)


def settle(given: dict[str, Any], target: Target, method: str) -> Hyperparameters:
    """Fill in the defaults that depend on the model or on other hyperparameters."""
    if method in _ONLY and (foreign := sorted(given.keys() - _ONLY[method][1])):
        raise ApiError(400, f"{foreign[0]}: {_ONLY[method][0]} has no such hyperparameter.", foreign[0])
    plain, context = Hyperparameters(**given), target.base.context_length
    defaults = {
        "learning_rate": target.base.learning_rate,
        "lora_alpha": 2 * plain.lora_rank,
        "group_size": min(MAX_GROUP_SIZE, max(2, round(plain.group_size * plain.compute_multiplier))),
        "max_completion_tokens": min(plain.max_completion_tokens, context // 2),
        "thinking": target.thinking,
    }
    if method == "supervised":
        defaults |= {"batch_size": 8, "learning_rate": min(1, SUPERVISED_PACE * target.base.learning_rate)}
    elif method == "reinforcement":
        defaults |= recipe_defaults(plain.recipe, given.get("max_completion_tokens", defaults["max_completion_tokens"]))
    if target.adapter:
        for name, value in [("lora_rank", target.adapter.rank), ("lora_alpha", target.adapter.alpha)]:
            if given.setdefault(name, value) != value:
                raise ApiError(400, f"{name}: a job that starts from an adapter keeps its value, {value}.", name)
    settled = Hyperparameters.model_validate(defaults | given)
    if settled.thinking:
        catalog.require_thinking(target.base)
    catalog.require_room_for_a_prompt(target.base, settled.max_completion_tokens)
    if settled.overlong_tokens > settled.max_completion_tokens:
        raise ApiError(400, "overlong_tokens: must be at most max_completion_tokens.", "overlong_tokens")
    return settled


def _recent_twin(session: Session, tenant_id: str, request_hash: str) -> JobRow | None:
    recent = owned(JobRow, tenant_id).where(JobRow.created_at > time.time() - RETRY_WINDOW_SECONDS)
    same = recent.where(JobRow.request_hash == request_hash).order_by(col(JobRow.created_at).desc())
    return session.exec(same).first()


def require_room_for_a_job(platform: Platform, session: Session, caller: Caller) -> None:
    tenant_id, limit = caller.tenant_id, platform.settings.max_unfinished_jobs_per_tenant
    caps.require_room(session, tenant_id, caller.key_id)
    unfinished = select(func.count()).where(col(JobRow.status).in_(UNFINISHED), JobRow.tenant_id == tenant_id)
    if session.exec(unfinished).one() >= limit:
        message = f"You have {limit} unfinished jobs, which is the limit. Cancel one or let one finish."
        raise ApiError(429, message, code="too_many_jobs")
