"""Measures the memory that a workload has been given, and sizes a replica's engine to fit it."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tunery.engine.card import GpuUnavailableError, capacity_of, find_card, find_card_in_subprocess, require_precision
from tunery.engine.faults import loading_model
from tunery.memory.budget import Capacity, DoesNotFitError
from tunery.memory.dimensions import Dimensions
from tunery.memory.footprints import GIB
from tunery.memory.serving import EmbeddedPlan, VllmPlan, plan_serving
from tunery.schemas.attempts import GPUS_VARIABLE, EngineSpec
from tunery.schemas.cards import Card
from tunery.schemas.models import HardwareProfile
from tunery.weights import model_folder


def measure_memory(
    hardware: HardwareProfile, allowed_bytes: int | None, in_subprocess: bool = False
) -> tuple[Capacity | None, Card | None]:
    """Return the workload's memory and its GPU. On a CPU there is no GPU, and the memory is known only if it was set.

    With `in_subprocess`, CUDA is not started in the calling process.
    """
    if hardware.device == "cpu":
        return (Capacity(allowed_bytes) if allowed_bytes else None), None
    card = find_card_in_subprocess() if in_subprocess else find_card()
    require_precision(card, hardware.dtype)
    return capacity_of(card, allowed_bytes), card


def size_engine(spec: EngineSpec) -> tuple[VllmPlan | EmbeddedPlan | None, Card | None]:
    """Return the engine's memory plan, if one can be made, and its GPU. Raise `DoesNotFitError` if it cannot fit."""
    entry = spec.base_model
    capacity, card = measure_memory(entry.hardware, spec.memory_bytes, in_subprocess=True)
    if not capacity:
        return None, None
    capacity = replace(capacity, gpus=gpu_count())
    with loading_model():
        model = Dimensions.read(model_folder(entry))
    plan = partial(
        plan_serving, entry, model, engine=spec.engine, max_adapters=spec.max_adapters, max_rank=spec.max_rank
    )
    try:
        return plan(capacity), card
    except DoesNotFitError as error:
        if card and fits_when_free(plan, capacity, card, spec.memory_bytes):
            raise GpuUnavailableError(f"Other workloads hold the GPU. {error.message}") from None
        raise


def fits_when_free(plan: Callable[[Capacity], object], free: Capacity, card: Card, allowed_bytes: int | None) -> bool:
    """Return whether a plan that failed on the GPU's free memory would succeed once other workloads have left.

    If it would not, this returns False, or raises the plan's `DoesNotFitError` for the whole card.
    """
    whole_card_bytes = min(card.total_bytes, allowed_bytes or card.total_bytes)
    if whole_card_bytes - free.bytes < GIB:  # nothing else is on the card
        return False
    plan(replace(free, bytes=whole_card_bytes))
    return True


def gpu_count() -> int:
    """Return how many GPUs the control plane has given this workload."""
    return max(1, int(os.environ.get(GPUS_VARIABLE, 1)))
