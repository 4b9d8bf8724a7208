"""Measures the memory that a workload has been given, and sizes a replica's engine to fit it."""

import os
from dataclasses import replace

from tunery.engine.card import capacity_of, find_card, find_card_in_subprocess, require_precision
from tunery.memory.budget import Capacity
from tunery.memory.dimensions import Dimensions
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
    model = Dimensions.read(model_folder(entry))
    return plan_serving(entry, model, capacity, spec.engine, spec.max_adapters, spec.max_rank), card


def gpu_count() -> int:
    """Return how many GPUs the control plane has given this workload."""
    return max(1, int(os.environ.get(GPUS_VARIABLE, 1)))
