"""Loads a training pool's base model with batch sizes that fit its memory, and starts its sampler."""

import math
import threading
from contextlib import ExitStack
from dataclasses import replace

from transformers import AutoConfig

from tunery.engine.attempt import Attempt
from tunery.engine.faults import loading_model
from tunery.engine.model import load_model
from tunery.engine.waiting import plan_when_free
from tunery.learner.fast.network import fast_path_obstacle
from tunery.learner.loss import recipe_losses
from tunery.learner.paths import network_for
from tunery.memory.budget import Capacity
from tunery.memory.demand import TrainingDemand
from tunery.memory.dimensions import Dimensions
from tunery.memory.layouts import unplanned_layout
from tunery.memory.shared_training import SharedDemand, SharedPlan, plan_shared
from tunery.memory.training import TrainingPlan, plan_training
from tunery.schemas.attempts import EventReport, TrainingPoolSpec
from tunery.schemas.cards import Card
from tunery.schemas.pool_layouts import PoolLayout
from tunery.training_pool.disk_share import disk_share
from tunery.training_pool.embedded_sampler import EmbeddedSampler
from tunery.training_pool.failures import end_replica
from tunery.training_pool.group.leader import Group
from tunery.training_pool.group.rendezvous import Orders
from tunery.training_pool.meter import Meter
from tunery.training_pool.operations import Pool, Sampler
from tunery.training_pool.residency import Residency
from tunery.training_pool.turns import Turns
from tunery.training_pool.vllm.leader import launch_samplers, open_vllm_sampler
from tunery.training_pool.vllm.process import NotStartedError
from tunery.weights import model_folder


def open_pool(
    attempt: Attempt, spec: TrainingPoolSpec, stack: ExitStack, stopping: threading.Event, group: Group | None = None
) -> Pool:
    """Return the pool, ready for its first operation. Its vLLM, if it has one, runs until `stack` is closed.

    A replica with several GPUs has a `group`.
    """
    entry = spec.base_model
    hardware = entry.hardware.with_base_bits(spec.base_bits)
    with loading_model():
        config = AutoConfig.from_pretrained(model_folder(entry), trust_remote_code=False)
    obstacle = fast_path_obstacle(config, hardware)
    plan, card = _plan_when_free(attempt, spec, not obstacle, group.gather() if group else None)
    layout = plan.layout if plan else unplanned_layout(spec.gpus, bool(spec.vllm_command))
    notices = _notices(spec, layout, obstacle)
    has_no_room = bool(spec.vllm_command and plan and card and not plan.vllm)
    if has_no_room:
        message = "The GPU has no room for vLLM beside the learner, so the slower sampler is used."
        notices.append(EventReport(key="no-vllm", message=message))
    store = group.rendezvous.connect() if group else None
    launched = stack.enter_context(launch_samplers(spec, layout, plan, card, store))

    # The position encoding follows the catalog's context, whatever the memory allows.
    planned = plan.hardware if plan else hardware
    model = group.load(Orders(layout=layout, planned=planned)) if group else load_model(entry, planned)
    if plan:
        model = replace(model, entry=entry.model_copy(update={"context_length": plan.context_length}))
    with loading_model():
        network_for(model)
        recipe_losses(model)

    meter = Meter()
    sampler: Sampler = EmbeddedSampler(model)
    if spec.vllm_command and not has_no_room:
        on_lost = group.end if group else end_replica
        try:
            sampler = stack.enter_context(
                open_vllm_sampler(
                    spec, layout, plan, card, model, meter, store, stopping, attempt.progress, launched, on_lost
                )
            )
        except NotStartedError as error:
            if layout.sampler_replicas:  # jobs would pay for the samplers' idle GPUs
                on_lost(error)
            notices.append(EventReport(key="no-vllm", level="warn", message=f"{error} The slower sampler is used."))
    budget = plan.adapters if isinstance(plan, SharedPlan) else None
    residency = Residency(budget.bytes if budget else math.inf)
    return Pool(model, sampler, meter, Turns(meter), notices, budget, residency, disk_share(spec))


def _notices(spec: TrainingPoolSpec, layout: PoolLayout, obstacle: str | None) -> list[EventReport]:
    """Return what each job is told about how the model is run. `obstacle` is what keeps it off the fast path."""
    notices = []
    if spec.gpus.count > 1:
        notices.append(EventReport(key="layout", message=layout.explanation))
    if obstacle or layout.is_sharded:
        feature = obstacle or "sharded weights"
        message = f"The fast path does not cover a model with {feature}, so this job takes the general path."
        notices.append(EventReport(key="slow-path", message=message))
    return notices


def _plan_when_free(
    attempt: Attempt, spec: TrainingPoolSpec, fast_path: bool, smallest_card_bytes: int | None
) -> tuple[TrainingPlan | None, Card | None]:
    """Plan every GPU for what is free on the leader's, or for the replica's smallest GPU if that has less."""

    def plan_for(capacity: Capacity) -> TrainingPlan:
        return _plan(spec, replace(capacity, pool=spec.gpus), fast_path)

    def while_waiting() -> None:
        attempt.progress()
        message = "Waiting, unbilled, for other workloads to free the GPU's memory."
        attempt.post("events", EventReport(key="busy-gpu", message=message))

    allowed_bytes = min(filter(None, [spec.memory_bytes, smallest_card_bytes]), default=None)
    return plan_when_free(spec.base_model.hardware, allowed_bytes, plan_for, while_waiting)


def _plan(spec: TrainingPoolSpec, capacity: Capacity, fast_path: bool) -> TrainingPlan:
    entry = spec.base_model
    model = replace(Dimensions.read(model_folder(entry)), fast_path=fast_path)
    with_vllm = bool(spec.vllm_command)
    if spec.sole_job:
        return plan_training(TrainingDemand.of(entry, model, spec.sole_job), capacity, with_vllm)
    demand = SharedDemand(entry, model, spec.base_bits, spec.max_rank, spec.max_adapters, with_vllm)
    return plan_shared(demand, capacity)
