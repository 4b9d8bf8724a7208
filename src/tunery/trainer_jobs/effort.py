"""How long sampling and learning take on a typical machine, from the arithmetic and the memory that they need.

These give the shape of the cost: how it grows with prompts, answers and rows. `pace` scales them to this installation.
"""

import math
from dataclasses import dataclass

from tunery.schemas.estimates import ModelSize
from tunery.schemas.models import MAX_SAMPLED_ROWS, HardwareProfile


@dataclass(frozen=True)
class Machine:
    flops: float
    weight_bytes: float  # read in a second
    cache_bytes: float  # attended to in a second, copies included
    layer_seconds: float  # whatever the layer holds
    start_seconds: float


# The first is fitted to two cores. The second is from an H100's data sheet, and has never been measured.
MACHINES = {
    "cpu": Machine(flops=7.5e10, weight_bytes=6e9, cache_bytes=4e9, layer_seconds=1.5e-3, start_seconds=15),
    "cuda": Machine(flops=3e14, weight_bytes=2e12, cache_bytes=3e11, layer_seconds=1.5e-3, start_seconds=60),
}


@dataclass(frozen=True)
class Load:
    """One step's or one validation's, in tokens."""

    prompts: int
    samples: int
    mean_prompt: float
    longest_prompt: float
    mean_answer: float
    longest_answer: float


def sampling_seconds(size: ModelSize, hardware: HardwareProfile, load: Load, max_tokens: int) -> float:
    machine, width = MACHINES[hardware.device], load.longest_prompt
    batches = math.ceil(load.samples / max(1, min(MAX_SAMPLED_ROWS, hardware.sampling_tokens // (width + max_tokens))))
    reading = (
        max(load.prompts, batches) * width * (2 * size.body_weights + 4 * size.layers * size.attention_width * width)
    )
    decoded = load.samples * (load.mean_answer - 1)
    writing = decoded * 2 * (size.body_weights + size.head_weights)
    cached = decoded * (width + load.mean_answer / 2) * 2 * size.layers * size.cache_width * _bytes(hardware)
    passes = batches * load.longest_answer
    return passes * _pass_seconds(size, hardware) + (reading + writing) / machine.flops + cached / machine.cache_bytes


def learning_seconds(size: ModelSize, hardware: HardwareProfile, load: Load) -> float:
    """For one group. The base's weights take no gradient, so the way back costs what the way forward does."""
    group, prompt = load.samples / load.prompts, load.mean_prompt
    parts = min(group, max(1, math.ceil(group * load.mean_answer / max(1, hardware.training_tokens - prompt))))
    answers = group * load.mean_answer / parts
    length, passes = prompt + answers, 3 if hardware.activation_checkpointing else 2
    flops = (
        length * (2 * size.body_weights + 6 * size.layers * size.attention_width * length)
        + answers * 2 * size.head_weights
    )
    return parts * passes * (flops / MACHINES[hardware.device].flops + _pass_seconds(size, hardware))


def _pass_seconds(size: ModelSize, hardware: HardwareProfile) -> float:
    machine = MACHINES[hardware.device]
    weights = (size.body_weights + size.head_weights) * _bytes(hardware)
    return (size.layers + 1) * machine.layer_seconds + weights / machine.weight_bytes


def _bytes(hardware: HardwareProfile) -> int:
    return 4 if hardware.dtype == "float32" else 2
