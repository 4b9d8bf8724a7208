"""What the client of ART's serverless backend sends, at version 0.5.23. It leaves out fields at their defaults."""

from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from tunery.schemas.base import Input, InvalidInputError, Name, Untrusted, explain
from tunery.schemas.trainers import StepRequest, TrainerName, turn_of

# Those that would change nothing but speed or plots.
_IGNORED = {"logprob_calculation_chunk_size", "packed_sequence_length", "plot_tensors", "precalculate_logprobs"}
_DEFAULTS: dict[str, object] = {
    "importance_sampling_level": "token",
    "kl_penalty_source": "current_learner",
    "kl_penalty_coef": 0,
    "advantage_balance": 0,
    "num_trajectories_learning_rate_multiplier_power": 0,
}


class ModelRequest(Input):
    entity: TrainerName | None = None
    project: TrainerName
    name: TrainerName
    base_model: Name
    return_existing: bool = False


class CheckpointSteps(Input):
    steps: list[int] = Field(max_length=100_000)


class _History(Untrusted):
    messages_and_choices: list[dict[str, Any]] = []

    @property
    def choices(self) -> list[dict[str, Any]]:
        return [each for each in self.messages_and_choices if "role" not in each]


class _Response(Untrusted):
    choices: list[dict[str, Any]] = Field(min_length=1, max_length=1)


class _Exchange(Untrusted):
    response: _Response


class _Exchanges(Input):
    chat_completions: list[_Exchange] = []
    completions: list[Any] = Field([], max_length=0)
    responses: list[Any] = Field([], max_length=0)
    messages: list[Any] = Field([], max_length=0)


class _Trajectory(_History):
    reward: float = 0
    initial_policy_version: int | None = None
    additional_histories: list[_History] = []
    exchanges: _Exchanges = _Exchanges()

    def turns(self) -> list[dict[str, object]]:
        choices = [choice for history in (self, *self.additional_histories) for choice in history.choices]
        choices += [each.response.choices[0] for each in self.exchanges.chat_completions]
        return [turn_of({"trainer_step": self.initial_policy_version} | choice) for choice in choices]


class _Group(Untrusted):
    trajectories: list[_Trajectory] = []


class _Config(BaseModel, extra="allow"):
    learning_rate: float | None = None
    loss_fn: Literal["cispo", "ppo"] | None = None
    ppo: bool | None = None
    scale_rewards: bool | None = None
    normalize_advantages: bool | None = None


class _TrainingJob(Input):
    model_id: Name
    trajectory_groups: list[_Group]
    experimental_config: _Config | None = None


def read_training_job(content: bytes) -> tuple[str, StepRequest]:
    """The trainer's id, and the step. A trajectory with no choice has nothing to train on, and is left out."""
    try:
        config = (job := _TrainingJob.model_validate_json(content)).experimental_config or _Config()
        for name, value in (config.model_extra or {}).items():
            if value is not None and value is not False and name not in _IGNORED and value != _DEFAULTS.get(name):
                raise ValueError(f"experimental_config.{name:.80}: this parameter is not supported")
        groups = [
            [{"reward": each.reward, "turns": turns} for each in group.trajectories if (turns := each.turns())]
            for group in job.trajectory_groups
        ]
        if not any(groups):
            raise ValueError("trajectory_groups: none holds a choice, and only choices are trained on")
        return job.model_id, StepRequest(
            groups=list(filter(None, groups)),
            learning_rate=config.learning_rate,
            recipe="grpo" if config.loss_fn == "ppo" or config.ppo else "cispo",
            scale_rewards=False not in (config.scale_rewards, config.normalize_advantages),
        )
    except ValidationError as error:
        raise explain(error.errors()) from None
    except ValueError as error:
        raise InvalidInputError(str(error)) from None
