"""Checks jobs, replicas and merges against this installation's memory, to refuse what cannot fit before it is billed.

This applies the plans of `tunery.memory` to the operator's settings. Where the memory or the model's sizes are unknown,
nothing is refused here, and the workload measures for itself when it starts.

`shared` is true for a replica of a shared pool, which serves many adapters on one base model. It is false for a replica
of a deployment, which serves one merged model.
"""

from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

import huggingface_hub
import psutil

from tunery.catalog import service as catalog
from tunery.catalog.shipped import DIMENSIONS, UNPINNED_BY_SOURCE
from tunery.core.compute.kubernetes.manifests import placement_name
from tunery.core.settings import Settings
from tunery.memory.budget import Capacity, DoesNotFitError
from tunery.memory.demand import Method, TrainingDemand
from tunery.memory.dimensions import Dimensions
from tunery.memory.serving import EmbeddedPlan, VllmPlan, check_merge, plan_serving
from tunery.memory.shared_training import SharedDemand, suits
from tunery.memory.training import TrainingPlan, plan_training
from tunery.schemas.attempts import SoleJob
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import FULL_BITS, CatalogEntry, Precision, Quantisation
from tunery.schemas.pool_layouts import ONE_GPU, PoolGpus

Role = Literal["training", "serving"]


def capacity(settings: Settings, entry: CatalogEntry, role: Role) -> Capacity | None:
    """Return the memory that this model's workloads get for training or serving, or None if it is unknown."""
    hardware = entry.hardware
    if settings.compute == "local":
        size = settings.gpu_memory if hardware.device == "cuda" else (settings.cpu_memory or _machine_bytes())
        return Capacity(int(size)) if size else None
    placement = settings.kubernetes.placements.get(placement_name(hardware)) if settings.kubernetes else None
    if not placement:
        return None
    placement = placement.for_role(role)
    if hardware.device == "cpu":
        return Capacity(quantity_bytes(placement.memory))
    return Capacity(quantity_bytes(placement.gpu_memory), max(1, placement.gpus)) if placement.gpu_memory else None


def pool_capacity(settings: Settings, entry: CatalogEntry) -> Capacity | None:
    """Return the memory and the GPUs of a replica of this model's training pool, or None if the memory is unknown."""
    room = capacity(settings, entry, "training")
    return replace(room, pool=pool_gpus(settings, entry)) if room else None


def pool_gpus(settings: Settings, entry: CatalogEntry) -> PoolGpus:
    """Return the GPUs that a new replica of this model's training pool gets."""
    if settings.compute == "local":
        return settings.local_pool_gpus(entry.hardware.device)
    placement = settings.kubernetes.placements.get(placement_name(entry.hardware)) if settings.kubernetes else None
    return placement.pool_gpus() if placement else ONE_GPU


def memory_bytes(settings: Settings, entry: CatalogEntry, role: Role) -> int | None:
    """Return the size of `capacity`: the memory of one GPU, or for a CPU model the workload's RAM."""
    room = capacity(settings, entry, role)
    return room.bytes if room else None


def quantity_bytes(quantity: str) -> int:
    """Read a size as Kubernetes writes it, such as `24Gi`."""
    from kubernetes.utils import parse_quantity  # slow to import, and only a cluster needs it

    return int(parse_quantity(quantity))


def engine_for(settings: Settings, entry: CatalogEntry, shared: bool) -> Literal["embedded", "vllm"]:
    """Return the model's engine. It is the embedded one if vLLM cannot run the weights, or apply adapters."""
    vllm_can = entry.vllm_takes_adapters if shared else entry.vllm_runs_source
    return settings.engine_on(entry.hardware.device) if vllm_can else "embedded"


def samples_with_vllm(settings: Settings, entry: CatalogEntry, base_bits: int = FULL_BITS) -> bool:
    """Return whether a training pool of this model samples with vLLM, if it has room for it.

    vLLM cannot hold the weights as a pool with fewer bits rounds them, so it would sample from another model.
    """
    return settings.samples_with_vllm(entry.hardware.device) and entry.vllm_takes_adapters and base_bits == FULL_BITS


def served_quantisation(settings: Settings, entry: CatalogEntry, shared: bool) -> Quantisation | None:
    """Return how the weights that a replica answers with are quantised. The embedded engine always reads `source`."""
    return entry.served.quantisation if engine_for(settings, entry, shared) == "vllm" else entry.quantisation


def plan_job(
    settings: Settings,
    entry: CatalogEntry,
    hyperparameters: Hyperparameters,
    method: Method,
    longest_prompt: int = 0,
    warm_start: bool = False,
) -> TrainingPlan | None:
    """Return the job's memory plan, or None if too little is known. Raise `DoesNotFitError` if it cannot fit."""
    room = pool_capacity(settings, entry)
    model = dimensions(settings, entry) if room else None
    if not (room and model):
        return None
    # In an `external` job the tenant sends its own episodes, which can be as long as the model's context.
    demand = TrainingDemand(
        entry, model, hyperparameters, method, longest_prompt, open_ended=method == "external", warm_start=warm_start
    )
    return plan_training(demand, room, samples_with_vllm(settings, entry, hyperparameters.base_bits))


def fits_shared_pool(settings: Settings, entry: CatalogEntry, job: SoleJob) -> bool:
    """Return whether a job may train on a shared replica of a training pool, and lose nothing much by it."""
    hyperparameters = job.hyperparameters
    room = pool_capacity(settings, entry)
    model = dimensions(settings, entry) if room else None
    if not (room and model):
        return hyperparameters.lora_rank <= settings.max_lora_rank
    shared = SharedDemand(
        entry,
        model,
        hyperparameters.base_bits,
        settings.max_lora_rank,
        settings.max_jobs_per_replica,
        samples_with_vllm(settings, entry, hyperparameters.base_bits),
    )
    return suits(shared, TrainingDemand.of(entry, model, job), room)


def plan_replica(
    settings: Settings, entry: CatalogEntry, shared: bool, model: Dimensions | None = None
) -> VllmPlan | EmbeddedPlan | None:
    """Return the plan for a replica of a shared pool or of a deployment, or raise `DoesNotFitError`."""
    room = capacity(settings, entry, "serving")
    if room and not model:
        model = dimensions(settings, entry)
    if not (room and model):
        return None
    adapters = settings.max_loaded_adapters if shared else 0
    return plan_serving(entry, model, room, engine_for(settings, entry, shared), adapters, settings.max_lora_rank)


def served_context(settings: Settings, entry: CatalogEntry, shared: bool) -> int:
    """Return the context that a replica has room for."""
    with suppress(DoesNotFitError):
        if plan := plan_replica(settings, entry, shared):
            return plan.context_length
    return entry.context_length


def fits_in(settings: Settings, entry: CatalogEntry, precision: Precision) -> bool:
    """Return whether a deployment's replica has room for a merged model in this precision."""
    try:
        plan_replica(settings, entry.merged(precision), shared=False)
    except DoesNotFitError:
        return False
    return True


def require_merge(settings: Settings, entry: CatalogEntry, rank: int) -> None:
    """Raise `DoesNotFitError` if merging an adapter of this rank is known not to fit."""
    room = capacity(settings, entry, "training")
    model = dimensions(settings, entry) if room else None
    if room and model:
        check_merge(entry, model, room, rank)


def dimensions(settings: Settings, entry: CatalogEntry) -> Dimensions | None:
    """Return the model's sizes without using the network, or None if its files are not cached, as after a restore."""
    shipped = DIMENSIONS.get(entry.source)
    if shipped and not (entry.source in UNPINNED_BY_SOURCE and entry.revision):  # a commit's own sizes come first
        return shipped
    try:
        return _read_dimensions(catalog.with_local_source(settings, entry).source, entry.revision)
    except (OSError, ValueError):
        return shipped


@lru_cache(maxsize=256)
def _read_dimensions(source: str, revision: str | None) -> Dimensions:
    if Path(source).is_absolute():
        return Dimensions.read(Path(source))
    config = huggingface_hub.hf_hub_download(source, "config.json", revision=revision, local_files_only=True)
    return Dimensions.read(Path(config).parent)


@lru_cache(maxsize=1)
def _machine_bytes() -> int:
    return psutil.virtual_memory().total
