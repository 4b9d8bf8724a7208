"""Moves a cycle along, by the same calls that a tenant would make. Its id is the idempotency key of each."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunery.accounts.callers import Caller, on_behalf
from tunery.continuous import service as schedules
from tunery.continuous.cycle_rows import CycleRows
from tunery.continuous.tables import CycleRow, ScheduleRow
from tunery.continuous.traffic_datasets import write_file
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.settings import DAY
from tunery.evaluations import service as evaluations
from tunery.evaluations.promotions import service as promotions
from tunery.graders import variables
from tunery.graders.scorers import templates
from tunery.grading import pinning
from tunery.schemas.evaluations import EvaluationRequest, PromotionRequest
from tunery.schemas.schedules import ScheduleRequest
from tunery.schemas.usage import in_dollars
from tunery.serving.aliases.service import require_alias
from tunery.serving.models import Target, resolve
from tunery.serving.traffic.tables import CompletionRow
from tunery.trainer_jobs.jobs import creation
from tunery.trainer_jobs.jobs import service as jobs

DECIDED = ("promoted", "canary", "rejected")
TRAINING_SHARE = 0.8  # of what is left of the budget; the rest is for the evaluation
_END_TOKENS = 8  # more than a template puts after an answer
Changes = dict[str, Any]


def advance(platform: Platform, schedule: ScheduleRow, cycle: CycleRow) -> Changes:
    """Takes the next step, if it is due, and gives what the row must record. An ApiError ends the cycle."""
    with platform.db.read() as session:
        caller, spent = on_behalf(session, cycle.tenant_id, schedule.key_id), schedules.cost(session, cycle)
    if cycle.promotion_id:
        promotion = promotions.get_promotion(platform, cycle.tenant_id, cycle.promotion_id)
        if promotion.status != "evaluating":
            return {} if promotion.status == "deploying" else promotion.model_dump(include={"status", "reason"})
    if schedule.deleted_at or spent > cycle.budget_micros:
        if cycle.promotion_id and not promotions.withdraw(platform, cycle.promotion_id, "Its cycle was stopped."):
            return {}  # it has been decided since, and stands
        spent_all = f"It used the {in_dollars(cycle.budget_micros)} that was left of the schedule's budget."
        raise ApiError(409, "The schedule was deleted." if schedule.deleted_at else spent_all)
    if cycle.promotion_id:
        return {}
    with platform.db.read() as session:
        if require_alias(session, cycle.tenant_id, cycle.alias).targets[:2] != (cycle.incumbent, None):
            raise ApiError(409, f"{cycle.alias} was changed meanwhile, so it is left as it is.")
        incumbent = resolve(session, cycle.tenant_id, cycle.incumbent)
    work = _Work(platform, caller, cycle, ScheduleRequest.model_validate(cycle.settings), incumbent)
    return work.evaluate() if cycle.candidate else work.train()


def stop(platform: Platform, cycle: CycleRow) -> None:
    with suppress(ApiError):  # it has ended
        jobs.request_cancel(platform, cycle.tenant_id, cycle.job_id or "")
    with suppress(ApiError):
        evaluation = evaluations.get_evaluation(platform, cycle.tenant_id, cycle.evaluation_id or "")
        if evaluation.status in evaluations.UNFINISHED:
            evaluations.delete_evaluation(platform, cycle.tenant_id, evaluation.id)


@dataclass(frozen=True)
class _Work:
    platform: Platform
    caller: Caller
    cycle: CycleRow
    settings: ScheduleRequest
    incumbent: Target

    def train(self) -> Changes:
        cycle, settings = self.cycle, self.settings
        more = {"budget_micros": int(cycle.budget_micros * TRAINING_SHARE), "metadata": {"cycle": cycle.id}}
        request = schedules.job_request(settings, cycle.incumbent, cycle.training_file_id or "unmade", **more)
        if not cycle.training_file_id:
            tokens = creation.settle_hyperparameters(request, self.incumbent).max_completion_tokens
            return self._file(held_out=False, answer_tokens=None if settings.method == "supervised" else tokens)
        if not cycle.job_id:
            return {"job_id": creation.create_job(self.platform, self.caller, request, cycle.id, is_retry=False).id}
        job = jobs.get_job(self.platform, cycle.tenant_id, cycle.job_id)
        if job.status in ("failed", "cancelled"):
            raise ApiError(409, f"Its job failed: {job.error.message}" if job.error else "Its job was cancelled.")
        if job.status == "paused" and job.paused_for not in (None, "request", "review"):
            raise ApiError(409, f"Its job was paused for {job.paused_for} at step {job.step}, and is cancelled.")
        return {"candidate": job.fine_tuned_model, "status": "evaluating"} if job.fine_tuned_model else {}

    def evaluate(self) -> Changes:
        cycle, settings = self.cycle, self.settings
        if not (file_id := settings.evaluation_file or cycle.held_out_file_id):
            return self._file(held_out=True, answer_tokens=settings.max_completion_tokens)
        if not cycle.evaluation_id:
            request = EvaluationRequest(
                **{name: getattr(settings, name) for name in ("environment", "guard_rails", "max_completion_tokens")},
                models=[cycle.incumbent, cycle.candidate],
                grader=settings.deciding[0],
                file=file_id,
            )
            return {"evaluation_id": evaluations.create_evaluation(self.platform, self.caller, request, cycle.id).id}
        promotion = PromotionRequest(
            **settings.model_dump(include={"guard_rail_tolerance", "canary_weight"}),
            alias=cycle.alias,
            model=cycle.candidate,
            evaluation=cycle.evaluation_id,
        )
        return {"promotion_id": promotions.create_promotion(self.platform, self.caller, promotion, cycle.id).id}

    def _file(self, held_out: bool, answer_tokens: int | None) -> Changes:
        """Without `answer_tokens`, it is for a supervised job."""
        cycle, base = self.cycle, self.incumbent.base

        def usable(stored: CompletionRow) -> bool:
            """One row that a job refuses would fail every cycle that drew it. No token is shorter than a byte."""
            answer = {"content": stored.correction} if stored.correction else stored.content["answer"]
            if answer_tokens is None and (
                bool(answer.get("reasoning")) != self.incumbent.thinks
                or (stored.content["tools"] and not base.tool_parser)
            ):
                return False
            tokens = answer_tokens or _END_TOKENS + sum(len(str(part).encode()) for part in answer.values())
            return stored.prompt_tokens + tokens <= base.context_length

        rows = CycleRows(cycle.tenant_id, cycle.alias, self.settings, cycle.new_since, cycle.created_at)
        with self.platform.db.read() as session:
            ids = rows.held_out(session) if held_out else rows.training(session)
            given = self.settings.deciding if held_out else [self.settings.grader] if answer_tokens else []
        needed = variables.row_variables(templates(*(pinning.pin(self.platform, self.caller, each) for each in given)))
        file, counts = write_file(self.platform, cycle.tenant_id, ids, answer_tokens is None, usable, needed, DAY)
        if held_out:
            return {"held_out_file_id": file.id}
        return {"training_file_id": file.id, "new_rows": counts["new"], "older_rows": counts["older"]}
