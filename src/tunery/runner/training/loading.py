"""Loads a job's base model with batch sizes that fit its memory, and tells the tenant of any slowdown or limit."""

from dataclasses import replace

from transformers import AutoConfig

from tunery.engine.attempt import Attempt
from tunery.engine.faults import loading_model
from tunery.engine.model import LoadedModel, load_model
from tunery.learner.fused import fast_path_obstacle
from tunery.memory.budget import Capacity
from tunery.memory.training import TrainingPlan
from tunery.runner.sizing import is_open_ended, plan_job
from tunery.runner.training.method import StepDroppedError
from tunery.runner.waiting import plan_when_free
from tunery.schemas.attempts import EventReport, JobSpec
from tunery.schemas.cards import Card
from tunery.weights import model_folder


def load_within_memory(attempt: Attempt, spec: JobSpec) -> tuple[LoadedModel, TrainingPlan | None, Card | None]:
    """Return the model, its memory plan (None if the memory is unknown) and its GPU (None on a CPU)."""

    def post_event(key: str, message: str) -> None:
        attempt.post("events", EventReport(key=key, message=message))

    entry = spec.base_model
    hardware = entry.hardware.with_base_bits(spec.hyperparameters.base_bits)
    with loading_model():
        config = AutoConfig.from_pretrained(model_folder(entry), trust_remote_code=False)
    if obstacle := fast_path_obstacle(config, hardware):
        message = f"The fast path does not cover a model with {obstacle}, so this job takes the general path."
        post_event("slow-path", message)

    def while_waiting() -> None:
        attempt.unbilled = True  # until training begins
        attempt.progress()
        post_event("busy-gpu", "Waiting, unbilled, for other workloads to free the GPU's memory.")
        if attempt.pausing:
            raise StepDroppedError

    def plan_for(capacity: Capacity) -> TrainingPlan:
        return plan_job(spec, capacity, spec.longest_prompt or 0, fast_path=not obstacle)

    plan, card = plan_when_free(entry.hardware, spec.memory_bytes, plan_for, while_waiting)
    if not plan:
        return load_model(entry, hardware), None, None
    if card and spec.vllm_command and not plan.vllm:
        post_event("no-vllm", "The GPU has no room for vLLM beside the learner, so the slower sampler is used.")
    if is_open_ended(spec) and plan.context_length < entry.context_length:
        post_event("short-context", f"To fit in memory, an episode may have at most {plan.context_length:,} tokens.")
        entry = entry.model_copy(update={"context_length": plan.context_length})
    # The position encoding follows the catalog's context, whatever this job's is.
    return replace(load_model(spec.base_model, plan.hardware), entry=entry), plan, card
