"""Sizes a job to the memory that it gets."""

from tunery.memory.budget import Capacity
from tunery.memory.demand import TrainingDemand
from tunery.memory.dimensions import Dimensions
from tunery.memory.training import TrainingPlan, plan_training
from tunery.schemas.attempts import JobSpec
from tunery.weights import model_folder


def is_open_ended(spec: JobSpec) -> bool:
    """Return whether the job's sequences can fill the model's context, as episodes and a trainer's input can."""
    return spec.external or any(task.environment for task in spec.tasks)


def plan_job(spec: JobSpec, capacity: Capacity, longest_prompt: int) -> TrainingPlan:
    """Return batch sizes with which the job fits in `capacity`, or raise `DoesNotFitError`."""
    demand = TrainingDemand(
        entry=spec.base_model,
        model=Dimensions.read(model_folder(spec.base_model)),
        settings=spec.hyperparameters,
        method="reinforcement" if spec.tasks else "external" if spec.external else "supervised",
        longest_prompt=longest_prompt,
        open_ended=is_open_ended(spec) or not longest_prompt,  # an earlier release may not have measured it
        warm_start=spec.warm_start,
    )
    return plan_training(demand, capacity, with_vllm=bool(spec.vllm_command))
