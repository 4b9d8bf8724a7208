"""Loads a training pool's base model with batch sizes that fit its memory, and starts its sampler."""

import math
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

from transformers import AutoConfig

from tunery.engine.attempt import Attempt
from tunery.engine.faults import loading_model
from tunery.engine.model import load_model
from tunery.engine.waiting import plan_when_free
from tunery.learner.fast.network import fast_path_obstacle
from tunery.learner.loss import recipe_losses
from tunery.learner.paths import network_for
from tunery.memory.budget import Capacity
from tunery.memory.dimensions import Dimensions
from tunery.memory.shared_training import SharedDemand, SharedPlan, plan_shared
from tunery.memory.training import TrainingDemand, TrainingPlan, plan_training
from tunery.schemas.attempts import EventReport, TrainingPoolSpec
from tunery.training_pool.disk_share import disk_share
from tunery.training_pool.embedded_sampler import EmbeddedSampler
from tunery.training_pool.meter import Meter
from tunery.training_pool.operations import Pool, Sampler
from tunery.training_pool.residency import Residency
from tunery.training_pool.turns import Turns
from tunery.training_pool.vllm.process import NotStartedError, running_vllm
from tunery.training_pool.vllm.sampler import VllmSampler
from tunery.weights import model_folder


def open_pool(attempt: Attempt, spec: TrainingPoolSpec, stack: ExitStack, stopping: threading.Event) -> Pool:
    """Return the pool, ready for its first operation. Its vLLM, if it has one, runs until `stack` is closed."""
    entry = spec.base_model
    hardware = entry.hardware.with_base_bits(spec.base_bits)
    notices = []
    with loading_model():
        config = AutoConfig.from_pretrained(model_folder(entry), trust_remote_code=False)
    if obstacle := fast_path_obstacle(config, hardware):
        message = f"The fast path does not cover a model with {obstacle}, so this job takes the general path."
        notices.append(EventReport(key="slow-path", message=message))

    def plan_for(capacity: Capacity) -> TrainingPlan:
        return _plan(spec, capacity, fast_path=not obstacle)

    def while_waiting() -> None:
        attempt.progress()
        message = "Waiting, unbilled, for other workloads to free the GPU's memory."
        attempt.post("events", EventReport(key="busy-gpu", message=message))

    plan, card = plan_when_free(entry.hardware, spec.memory_bytes, plan_for, while_waiting)
    # The position encoding follows the catalog's context, whatever the memory allows.
    model = load_model(entry, plan.hardware if plan else hardware)
    if plan:
        model = replace(model, entry=entry.model_copy(update={"context_length": plan.context_length}))
    with loading_model():
        network_for(model)
        recipe_losses(model)
    meter = Meter()
    sampler: Sampler = EmbeddedSampler(model)
    if spec.vllm_command and plan and card and not plan.vllm:
        message = "The GPU has no room for vLLM beside the learner, so the slower sampler is used."
        notices.append(EventReport(key="no-vllm", message=message))
    elif spec.vllm_command:
        try:
            sizes = plan.vllm if plan else None
            vllm = stack.enter_context(running_vllm(spec, model.entry.context_length, attempt.progress, sizes, card))
            sampler = stack.enter_context(closing(VllmSampler(vllm, model, meter, Path.cwd() / "published", stopping)))
        except NotStartedError as error:
            notices.append(EventReport(key="no-vllm", level="warn", message=f"{error} The slower sampler is used."))
    budget = plan.adapters if isinstance(plan, SharedPlan) else None
    residency = Residency(budget.bytes if budget else math.inf)
    return Pool(model, sampler, meter, Turns(meter), notices, budget, residency, disk_share(spec))


def _plan(spec: TrainingPoolSpec, capacity: Capacity, fast_path: bool) -> TrainingPlan:
    entry = spec.base_model
    model = replace(Dimensions.read(model_folder(entry)), fast_path=fast_path)
    with_vllm = bool(spec.vllm_command)
    if spec.sole_job:
        return plan_training(TrainingDemand.of(entry, model, spec.sole_job), capacity, with_vllm)
    demand = SharedDemand(entry, model, spec.base_bits, spec.max_rank, spec.max_adapters, with_vllm)
    return plan_shared(demand, capacity)
