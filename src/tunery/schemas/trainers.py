"""Trainers: adapters that learn, a step at a time, from episodes that the tenant has played and scored itself."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tunery.schemas.base import Input, Name, Output
from tunery.schemas.hyperparameters import MAX_SCORE, Hyperparameters, Recipe
from tunery.schemas.usage import Micros

MAX_STEP_BYTES = 16 * 1024 * 1024
MAX_ART_BYTES = 64 * 1024 * 1024  # its client sends whole replies
ART_PREFIX = "wandb-artifact:///"
_MODEL = re.compile(rf"(?:trainer:|{ART_PREFIX})([^:]+)(?::step([0-9]{{1,9}}))?")

TrainerName = Annotated[str, Field(min_length=1, max_length=200, pattern=r"^[^:\x00-\x1f\x7f]*$")]
TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)]


def split_model(model: object) -> tuple[str, int | None] | None:
    """The trainer that a model's name stands for, if any, and the step, if it names one."""
    found = _MODEL.fullmatch(model) if isinstance(model, str) else None
    return (found[1], int(found[2]) if found[2] else None) if found else None


class TrainerRequest(Input):
    name: TrainerName
    model: Name = Field(description="A base model, a fine-tuned model or a checkpoint.")
    hyperparameters: Hyperparameters = Hyperparameters()
    idle_seconds: float = Field(300, ge=1, le=3600, description="How long its runner waits, billed, for another step.")
    max_staleness: int = Field(4, ge=0, le=64, description="How many steps behind an episode may be.")
    budget_micros: Micros | None = None
    return_existing: bool = Field(False, description="Give the trainer of this name, if it starts from this model.")


class Trainer(Output):
    id: str
    object: Literal["trainer"] = "trainer"
    created_at: int
    name: str
    model: str = Field(description="The name to sample by. It follows the latest step; add `:step3` to fix one.")
    step: int
    checkpoint: str | None = Field(description="The latest step's own name, for aliases and deployments.")
    job_id: str = Field(description="Has its events, checkpoints, budget and cost.")
    status: str = Field(description="Its job's. It is paused, and not billed, while it is idle.")
    idle_seconds: float
    max_staleness: int


class Turn(Input):
    """One reply, as the endpoint gave it."""

    prompt_token_ids: TokenIds
    token_ids: TokenIds
    logprobs: list[Annotated[float, Field(le=1e-3, ge=-1e4)]]
    trainer_step: int | None = Field(None, ge=0, lt=2**31, description="Without it, it counts as one step behind.")

    @model_validator(mode="after")
    def _one_for_each(self) -> Self:
        if len(self.logprobs) != len(self.token_ids):
            raise ValueError("give one of logprobs for each of token_ids")
        return self


class ScoredEpisode(Input):
    reward: float = Field(ge=-MAX_SCORE, le=MAX_SCORE)
    turns: list[Turn] = Field(min_length=1, max_length=256)


class StepRequest(Input):
    groups: list[Annotated[list[ScoredEpisode], Field(min_length=1, max_length=256)]] = Field(
        min_length=1, max_length=1024, description="The episodes of a group are compared."
    )
    learning_rate: float | None = Field(None, gt=0, le=1, description="By default the trainer's.")
    recipe: Recipe | None = Field(None, description="By default the trainer's.")
    scale_rewards: bool | None = Field(None, description="Whether advantages are divided by their group's spread.")


class TrainerStep(Output):
    id: str
    object: Literal["trainer.step"] = "trainer.step"
    created_at: int
    status: str = Field(description="pending, succeeded or failed.")
    step: int | None
    model: str | None = Field(description="The checkpoint, which can be called as soon as it is named here.")
    metrics: dict[str, float]
    error: str | None


def turn_of(choice: object) -> dict[str, object]:
    """A `Turn`'s fields, from a chat completion's choice as JSON. It raises ValueError if that lacks them."""
    match choice:
        case {"prompt_token_ids": list(prompt), "token_ids": list(ids), "logprobs": {"content": list(entries)}, **rest}:
            logprobs = [entry.get("logprob") if isinstance(entry, dict) else None for entry in entries]
            step = rest.get("trainer_step")
            return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs, "trainer_step": step}
    raise ValueError("a choice has no token ids or no logprobs. Sample by the trainer's name, and keep choices whole")
