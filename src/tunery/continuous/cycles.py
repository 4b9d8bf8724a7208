"""Takes a cycle through its steps: write a training file, run a job, evaluate its model, and ask for a promotion.

A cycle creates its job, evaluation and promotion with the same functions that a tenant's requests use. The cycle's id
is the idempotency key of each, so a step that is repeated after a crash creates no second one.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunery.accounts.callers import Caller, on_behalf
from tunery.continuous import service as schedules
from tunery.continuous.cycle_rows import CycleRows
from tunery.continuous.row_checks import CycleRowCheck
from tunery.continuous.tables import CycleRow, ScheduleRow
from tunery.continuous.traffic_datasets import write_file
from tunery.continuous.traffic_rows import RowForm
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.settings import DAY
from tunery.environments.backends import needs_reward
from tunery.evaluations import service as evaluations
from tunery.evaluations.promotions import service as promotions
from tunery.graders.scorers import field_check
from tunery.grading.saved import pinning
from tunery.schemas.evaluations import EvaluationRequest, PromotionRequest
from tunery.schemas.schedules import ScheduleRequest
from tunery.schemas.usage import in_dollars
from tunery.serving.aliases.service import require_alias
from tunery.serving.models import Target, resolve
from tunery.trainer_jobs.jobs import creation
from tunery.trainer_jobs.jobs import service as jobs

# The statuses of a cycle whose evaluation reached a verdict.
DECIDED = ("promoted", "canary", "rejected")
# The share of a cycle's budget that its job may use. The remainder is for the evaluation.
TRAINING_SHARE = 0.8
# New values for a cycle's columns. No changes means that the cycle is waiting.
Changes = dict[str, Any]


def advance(platform: Platform, schedule: ScheduleRow, cycle: CycleRow) -> Changes:
    """Take the cycle's next step, if it is due, and return the changes to its row. Raise ApiError to end the cycle."""
    with platform.db.read() as session:
        caller = on_behalf(session, cycle.tenant_id, schedule.key_id, via="schedule")
        spent = schedules.cost(session, cycle)
    if cycle.promotion_id:
        promotion = promotions.get_promotion(platform, cycle.tenant_id, cycle.promotion_id)
        if promotion.status != "evaluating":
            return {} if promotion.status == "deploying" else promotion.model_dump(include={"status", "reason"})
    if schedule.deleted_at or spent > cycle.budget_micros:
        if cycle.promotion_id and not promotions.withdraw(platform, cycle.promotion_id, "Its cycle was stopped."):
            return {}  # the promotion was decided a moment ago, and that decision stands
        over_budget = f"The cycle used up the {in_dollars(cycle.budget_micros)} that was left of the schedule's budget."
        raise ApiError(409, "The schedule was deleted." if schedule.deleted_at else over_budget)
    if cycle.promotion_id:
        return {}
    with platform.db.read() as session:
        alias = require_alias(session, cycle.tenant_id, cycle.alias)
        if alias.model != cycle.incumbent or alias.canary_model is not None:
            raise ApiError(409, f"{cycle.alias} was changed meanwhile, so it is left as it is.")
        incumbent = resolve(session, cycle.tenant_id, cycle.incumbent)
    steps = _Steps(platform, caller, cycle, ScheduleRequest.model_validate(cycle.settings), incumbent)
    return steps.evaluate() if cycle.candidate else steps.train()


def stop(platform: Platform, cycle: CycleRow) -> None:
    """Cancel the cycle's job, and delete its evaluation if that is unfinished."""
    with suppress(ApiError):  # the job has ended, or was never created
        jobs.request_cancel(platform, cycle.tenant_id, cycle.job_id or "")
    with suppress(ApiError):  # the evaluation was deleted, or never created
        evaluation = evaluations.get_evaluation(platform, cycle.tenant_id, cycle.evaluation_id or "")
        if evaluation.status in evaluations.UNFINISHED:
            evaluations.delete_evaluation(platform, cycle.tenant_id, evaluation.id)


@dataclass(frozen=True)
class _Steps:
    """The steps of one cycle. Each call takes the first step whose result the cycle's row does not yet hold."""

    platform: Platform
    caller: Caller
    cycle: CycleRow
    settings: ScheduleRequest
    incumbent: Target

    def train(self) -> Changes:
        """Write the training file, or create the job, or check whether the job has produced the candidate."""
        cycle = self.cycle
        request = schedules.job_request(
            self.settings,
            cycle.incumbent,
            cycle.training_file_id or schedules.NO_FILE_YET,
            budget_micros=int(cycle.budget_micros * TRAINING_SHARE),
            metadata={"cycle": cycle.id},
        )
        if not cycle.training_file_id:
            tokens = creation.settle_hyperparameters(request, self.incumbent).max_completion_tokens
            answer_tokens = None if self.settings.method == "supervised" else tokens
            return self._write_file(held_out=False, answer_tokens=answer_tokens)
        if not cycle.job_id:
            return {"job_id": creation.create_job(self.platform, self.caller, request, cycle.id).id}
        job = jobs.get_job(self.platform, cycle.tenant_id, cycle.job_id)
        if job.status in ("failed", "cancelled"):
            raise ApiError(409, f"Its job failed: {job.error.message}" if job.error else "Its job was cancelled.")
        # A pause that a person asked for, or that a full storage quota caused, is waited out. Others end the cycle.
        if job.status == "paused" and job.paused_for not in (None, "request", "review", "storage"):
            raise ApiError(409, f"Its job was paused for {job.paused_for} at step {job.step}, so it was cancelled.")
        return {"candidate": job.fine_tuned_model, "status": "evaluating"} if job.fine_tuned_model else {}

    def evaluate(self) -> Changes:
        """Write the held-out file, or create the evaluation, or create the promotion that waits for its result."""
        cycle = self.cycle
        settings = self.settings
        file_id = settings.evaluation_file or cycle.held_out_file_id
        if not file_id:
            return self._write_file(held_out=True, answer_tokens=settings.max_completion_tokens)
        if not cycle.evaluation_id:
            request = EvaluationRequest(
                models=[cycle.incumbent, cycle.candidate],
                grader=settings.evaluation_grader or settings.grader,
                environment=settings.environment,
                response_format=settings.response_format,
                guard_rails=settings.guard_rails,
                max_completion_tokens=settings.max_completion_tokens,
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

    def _write_file(self, held_out: bool, answer_tokens: int | None) -> Changes:
        """Write the cycle's training file or its held-out file.

        `answer_tokens` is the room that each prompt must leave for a sampled answer. It is None for a supervised job,
        whose rows bring their own answers.
        """
        cycle = self.cycle
        settings = self.settings
        supervised = answer_tokens is None
        rows = CycleRows(cycle.tenant_id, cycle.alias, settings, cycle.new_since, cycle.created_at)
        with self.platform.db.read() as session:
            if held_out:
                selection = rows.held_out(session)
                graders = settings.deciding  # the evaluation's grader and its guard rails
            else:
                selection = rows.training(session)
                graders = [] if supervised else [settings.grader]
        pinned = [pinning.pin(self.platform, self.caller, grader) for grader in graders]
        form = RowForm(supervised, has_environment=bool(settings.environment), replays_calls=needs_reward(*pinned))
        held_to_schema = bool(settings.response_format) and not supervised
        check = CycleRowCheck(self.incumbent, answer_tokens, field_check(*pinned), held_to_schema)
        file, counts = write_file(
            self.platform, cycle.tenant_id, selection, form, check.reason_to_leave_out, expires_after=DAY
        )
        if held_out:
            return {"held_out_file_id": file.id, "evaluation_left_out": file.left_out}
        return {
            "training_file_id": file.id,
            "new_rows": counts["new"],
            "older_rows": counts["older"],
            "left_out": file.left_out,
        }
