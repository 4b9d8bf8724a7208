"""The requests that the client of ART (Agent Reinforcement Trainer) sends to its serverless backend, as of 0.5.23.

That client leaves out the fields that are at their defaults.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from tunery.schemas.base import Input, InvalidInputError, Name, Untrusted, explain
from tunery.schemas.trainers import StepRequest, TrainerName, turn_of

# These options of `experimental_config` are ignored, because they would change nothing but speed or plots.
_IGNORED = {"logprob_calculation_chunk_size", "packed_sequence_length", "plot_tensors", "precalculate_logprobs"}
# These options are not supported, but are accepted at ART's default values.
_DEFAULTS: dict[str, object] = {
    "importance_sampling_level": "token",
    "kl_penalty_source": "current_learner",
    "kl_penalty_coef": 0,
    "advantage_balance": 0,
    "num_trajectories_learning_rate_multiplier_power": 0,
}
_EmptyList = Annotated[list[Any], Field(max_length=0)]


class ModelRequest(Input):
    """ART's request to register a model, which creates a trainer."""

    entity: TrainerName | None = None
    project: TrainerName
    name: TrainerName
    base_model: Name
    return_existing: bool = False


class CheckpointSteps(Input):
    """The steps whose checkpoints are to be deleted."""

    steps: list[int] = Field(max_length=100_000)


class _History(Untrusted):
    messages_and_choices: list[dict[str, Any]] = []

    @property
    def choices(self) -> list[dict[str, Any]]:
        """Return the model's own replies. In ART's list, a message has a `role` and a choice has none."""
        return [entry for entry in self.messages_and_choices if "role" not in entry]


class _Response(Untrusted):
    choices: list[dict[str, Any]] = Field(min_length=1, max_length=1)


class _Exchange(Untrusted):
    response: _Response


class _Exchanges(Input):
    """The API calls that ART recorded in a trajectory. Only chat completions are supported."""

    chat_completions: list[_Exchange] = []
    completions: _EmptyList = []
    responses: _EmptyList = []
    messages: _EmptyList = []


class _Trajectory(_History):
    reward: float = 0
    initial_policy_version: int | None = None
    additional_histories: list[_History] = []
    exchanges: _Exchanges = _Exchanges()

    def turns(self) -> list[dict[str, object]]:
        """Return the fields of a trainer's `Turn` for each reply of the model in this trajectory."""
        choices = [choice for history in (self, *self.additional_histories) for choice in history.choices]
        choices += [exchange.response.choices[0] for exchange in self.exchanges.chat_completions]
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
    """Parse ART's request for a training job, and return the trainer's id and the step to take.

    A trajectory that holds no reply of the model has nothing to train on, and is left out.
    """
    try:
        job = _TrainingJob.model_validate_json(content)
        config = job.experimental_config or _Config()
        for name, value in (config.model_extra or {}).items():
            if value is not None and value is not False and name not in _IGNORED and value != _DEFAULTS.get(name):
                raise ValueError(f"experimental_config.{name:.80}: this parameter is not supported")
        groups = [
            [
                {"reward": trajectory.reward, "turns": turns}
                for trajectory in group.trajectories
                if (turns := trajectory.turns())
            ]
            for group in job.trajectory_groups
        ]
        if not any(groups):
            raise ValueError("trajectory_groups: no trajectory holds a choice, and only choices are trained on")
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
