"""The SDK's operations on trainers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from pydantic import BaseModel

from tunery.schemas.base import Deleted
from tunery.schemas.trainers import Trainer, TrainerStep, turn_of
from tunery.sdk.errors import TuneryError
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of, poll


@dataclass(frozen=True)
class Episode:
    """`choices` are the model's replies in order, each a chat completion's choice as any client gives it."""

    reward: float
    choices: Sequence[BaseModel | Mapping[str, Any]]


class TrainerOptions(TypedDict, total=False):
    learning_rate: float
    lora_rank: int
    lora_alpha: int
    kl_coef: float
    recipe: str
    updates_per_step: int
    max_completion_tokens: int
    keep_checkpoints: int


def create_trainer(
    name: str,
    *,
    model: str,
    idle_seconds: float = 300,
    max_staleness: int = 4,
    budget_micros: int | None = None,
    return_existing: bool = False,
    **hyperparameters: Unpack[TrainerOptions],
) -> Plan[Trainer]:
    """Nothing is billed until its first step. With `return_existing`, a script that is run again goes on."""
    limits = {"idle_seconds": idle_seconds, "max_staleness": max_staleness, "budget_micros": budget_micros}
    body = {"name": name, "model": model, "hyperparameters": hyperparameters, "return_existing": return_existing}
    return fetch(Trainer, Request("POST", "/trainers", json=body | limits, creates=True))


def take_step(
    trainer: Trainer | str,
    groups: Sequence[Sequence[Episode]],
    *,
    learning_rate: float | None = None,
    timeout: float | None = None,
) -> Plan[TrainerStep]:
    """Learn from the groups, and return once the new checkpoint can be called. Raises TuneryError if it fails."""
    body = {"groups": [list(map(_written, group)) for group in groups], "learning_rate": learning_rate}
    sent = yield from fetch(TrainerStep, Request("POST", _path(trainer, "steps"), json=body, creates=True))
    latest = Request("GET", path_of("trainer_steps", sent.id))
    step = yield from poll(lambda: fetch(TrainerStep, latest), lambda it: it.status != "pending", None, timeout)
    if step.error:
        raise TuneryError(f"The step failed, and the trainer is as it was. {step.error}")
    return step


def get_trainer(trainer: Trainer | str) -> Plan[Trainer]:
    return fetch(Trainer, Request("GET", _path(trainer)))


def list_trainers(limit: int | None = None) -> Plan[list[Trainer]]:
    """Newest first."""
    return fetch_all(Trainer, "/trainers", limit)


def delete_trainer(trainer: Trainer | str) -> Plan[Deleted]:
    """Stop it and free its name. Its checkpoints stay usable."""
    return fetch(Deleted, Request("DELETE", _path(trainer)))


def _written(episode: Episode) -> dict[str, object]:
    choices = [each.model_dump() if isinstance(each, BaseModel) else each for each in episode.choices]
    try:
        return {"reward": float(episode.reward), "turns": list(map(turn_of, choices))}
    except ValueError as error:
        raise TuneryError(f"An episode cannot be sent: {error}.") from None


def _path(trainer: Trainer | str, *rest: str) -> str:
    return path_of("trainers", trainer if isinstance(trainer, str) else trainer.id, *rest)
