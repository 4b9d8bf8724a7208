"""Rollouts: the answers that a job sampled, with their scores.

A group is the set of answers to one prompt, which training compares with each other.
"""

from typing import Any, Literal

from pydantic import Field

from tunery.schemas.base import TASK_NAME, Input, Name, Output
from tunery.schemas.graders import AnyGrader, TrainerState
from tunery.schemas.hyperparameters import MAX_GROUP_SIZE

Split = Literal["training", "validation"]
Sort = Literal["groups", "highest", "lowest", "longest", "shortest", "overrated"]
Only = Literal["errors", "evaluation_errors", "cut_off", "same_answer"]
SAME_ANSWER_PROMPTS = 32  # how many of the latest training prompts are checked for getting the same answer
MAX_GROUPS = 1024  # stored for one step and split
MAX_REPORT_BYTES = 64 * 1024 * 1024


class Graded(Output):
    """An answer and its scores."""

    answer: str
    tool_calls: list[dict[str, Any]] = Field([], description="The calls that the answer made, if its row has tools.")
    reasoning: str = ""
    raw_text: str | None = Field(
        None, description="All that the model wrote, with the tags of reasoning and calls, if that is not `answer`."
    )
    finish_reason: str = "stop"
    score: float | None = Field(
        allow_inf_nan=False, description="The grader's score. Null if the answer was left out of its group."
    )
    parts: dict[str, float | None] = {}  # the score from each part of a grader that has several
    evaluation_score: float | None = Field(None, description="For a validation answer, the evaluation grader's score.")
    error: str | None = None
    evaluation_error: str | None = Field(None, description="Why the evaluation grader failed on a validation answer.")
    judge_reasoning: str = ""
    turns: list[dict[str, Any]] = Field([], description="In an environment, the messages that followed the prompt.")
    environment_reward: float | None = None
    environment_failed: bool = Field(False, description="Whether `error` is the environment's, so no grader counts.")
    staleness: int | None = Field(
        None, description="How many steps behind the learner the weights that sampled it were, if that is known."
    )


class SampleReport(Graded):
    """A rollout as it is stored, with all else that reward functions were given, so that it can be scored again."""

    token_ids: list[int]
    trainer_state: TrainerState | None = None  # None in the rollouts of earlier releases
    null_columns: list[str] = []  # the columns of the file that the row lacks


class GroupReport(Input):
    """One group of graded answers, as a job's runner reports it to the server."""

    step: int = Field(ge=0, lt=2**31)
    split: Split
    place: int = Field(
        ge=0, lt=MAX_GROUPS, description="The prompt's position in its step's batch, or in the validation file."
    )
    line: int = Field(ge=0, lt=2**31)
    item: str = Field(description="The row, as JSON.")
    samples: list[SampleReport] = Field(min_length=1, max_length=MAX_GROUP_SIZE)
    task: str = Field("", pattern=TASK_NAME)


class GroupReports(Input):
    groups: list[GroupReport] = Field(max_length=1024)


class Rollout(Graded):
    """An answer that a job sampled, with its scores."""

    id: str
    object: Literal["rollout"] = "rollout"
    step: int
    split: str
    group: str = Field(description="An id that is shared by the answers that were compared with each other.")
    line: int = Field(
        description="The row's line in its file, or its position if the file's format has no lines. For a trainer, the "
        "group's position in its step."
    )
    prompt: str = Field(description="The user's last message, and any tool calls and results after it.")
    item: dict[str, Any]
    tokens: int
    grader_version: int
    task: str | None = None


class RolloutFilter(Input):
    step: int | None = Field(None, ge=0, lt=2**31)
    split: Split = "training"
    group: str | None = None
    sort: Sort = Field(
        "groups", description="`overrated` starts with the answers whose score most exceeds their evaluation score."
    )
    task: Name | None = None
    first_step: int | None = Field(None, ge=0, lt=2**31)
    last_step: int | None = Field(None, ge=0, lt=2**31)
    only: Only | None = Field(
        None,
        description="Keep only the answers on which the grader or the evaluation grader failed, those that were cut "
        "off, or those that give the commonest answer.",
    )
    grader_version: int | None = Field(None, ge=1, lt=2**31)


class RescoreRequest(Input):
    grader: AnyGrader
    step: int | None = Field(None, ge=1, lt=2**31)
    groups: int = Field(32, ge=1, le=256, description="The number of groups to rescore, starting from the latest.")
    task: Name | None = Field(None, description="If the job has several tasks, the task whose rollouts to rescore.")
    every_score: bool = Field(False, description="Whether to fill the reply's `scores`.")


class RevisedScore(Output):
    score: float | None = Field(description="The revised grader's score.")
    parts: dict[str, float | None]
    error: str | None
    judge_reasoning: str = Field("", description="The reasons that the revised grader's judges gave.")


class ScoreChange(RevisedScore):
    rollout: Rollout


class Rescoring(Output):
    """How a revised grader would have scored stored rollouts. Nothing is changed.

    A group is without signal if all its answers score the same, so that training learns nothing from it.
    """

    groups: int
    samples: int
    changed: int
    errors: int
    refusals: list[str] = Field([], description="What the sandbox refused to the grader, which may make scores wrong.")
    mean_before: float | None
    mean_after: float | None
    groups_with_new_winner: int
    groups_without_signal_before: int
    groups_without_signal_after: int
    changes: list[ScoreChange] = Field(
        description="The rollouts whose scores change most. Those on which the grader failed come first."
    )
    scores: dict[str, RevisedScore] = Field(
        {}, description="Every revised score by rollout id, if the request set `every_score`."
    )
