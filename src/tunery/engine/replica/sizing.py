"""Measures what a workload has been given, and sizes a replica's engine to it."""

import os
from dataclasses import replace

from tunery.engine.card import capacity_of, find_card, find_card_apart, require_precision
from tunery.memory.budget import Capacity
from tunery.memory.dimensions import Dimensions
from tunery.memory.serving import EmbeddedPlan, VllmPlan, plan_serving
from tunery.schemas.attempts import GPUS_VARIABLE, EngineSpec
from tunery.schemas.cards import Card
from tunery.schemas.models import HardwareProfile
from tunery.weights import model_folder


def measure(
    hardware: HardwareProfile, allowed_bytes: int | None, apart: bool = False
) -> tuple[Capacity | None, Card | None]:
    """Return the workload's memory and its GPU. With `apart`, CUDA is not started in this process."""
    if hardware.device == "cpu":
        return Capacity(allowed_bytes) if allowed_bytes else None, None
    card = find_card_apart() if apart else find_card()
    require_precision(card, hardware.dtype)
    return capacity_of(card, allowed_bytes), card


def size_engine(spec: EngineSpec) -> tuple[VllmPlan | EmbeddedPlan | None, Card | None]:
    entry = spec.base_model
    capacity, card = measure(entry.hardware, spec.memory_bytes, apart=True)
    if not capacity:
        return None, None
    capacity = replace(capacity, gpus=max(1, int(os.environ.get(GPUS_VARIABLE, 1))))
    return plan_serving(entry, Dimensions.read(model_folder(entry)), capacity, spec.engine, spec.max_adapters), card
