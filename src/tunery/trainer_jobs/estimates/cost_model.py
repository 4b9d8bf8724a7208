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
    shared: float = 0  # with which all the prompts begin
    distinct_share: float = 1  # of a group's answers, what is left once equal beginnings count once


def sampling_seconds(size: ModelSize, hardware: HardwareProfile, load: Load, max_tokens: int) -> float:
    machine, width = MACHINES[hardware.device], load.longest_prompt
    batches = math.ceil(load.samples / max(1, min(MAX_SAMPLED_ROWS, hardware.sampling_tokens // (width + max_tokens))))
    reading = _tree_seconds(size, hardware, max(load.prompts, batches), load.mean_prompt, load.shared, heads=1)
    decoded = load.samples * (load.mean_answer - 1)
    writing = decoded * 2 * (size.body_weights + size.head_weights)
    held = width * load.prompts / load.samples + load.mean_answer / 2
    cached = decoded * held * 2 * size.layers * size.cache_width * _bytes(hardware)
    passes = batches * (load.longest_answer - 1)
    return reading + passes * _pass_seconds(size, hardware) + writing / machine.flops + cached / machine.cache_bytes


def learning_seconds(size: ModelSize, hardware: HardwareProfile, load: Load, groups: float) -> float:
    """For one update on so many groups."""
    answers = load.samples / load.prompts * load.mean_answer * load.distinct_share
    parts = math.ceil(
        answers / max(hardware.training_tokens - load.mean_prompt, load.mean_prompt / 2, load.mean_answer)
    )
    length = load.mean_prompt + answers / parts
    return _ways(hardware, length) * _tree_seconds(
        size, hardware, groups * parts, length, load.shared, heads=answers / parts
    )


def imitating_seconds(size: ModelSize, hardware: HardwareProfile, load: Load, learning: bool) -> float:
    """For a supervised job's step or validation. A prompt here is a whole conversation."""
    seconds = _tree_seconds(size, hardware, load.prompts, load.mean_prompt, load.shared, heads=load.mean_answer)
    return seconds * (_ways(hardware, load.mean_prompt) if learning else 1)


def _ways(hardware: HardwareProfile, length: float) -> float:
    """The base's weights take no gradient, so the way back costs little more than the way forward."""
    recomputes = hardware.activation_checkpointing and max(length, hardware.training_tokens) > hardware.recompute_above
    return 3.3 if recomputes else 2.3


def _tree_seconds(
    size: ModelSize, hardware: HardwareProfile, count: float, length: float, shared: float, heads: float
) -> float:
    """A forward pass over sequences that begin alike, with so many tokens of each going through the output head."""
    own = max(1, length - shared)
    passes = math.ceil(count / max(1, (hardware.training_tokens - shared) // own))
    tokens = passes * shared + count * own
    attention = 2 * size.layers * size.attention_width * tokens / max(1, passes)
    flops = tokens * (2 * size.body_weights + attention) + count * heads * 2 * size.head_weights
    return flops / MACHINES[hardware.device].flops + passes * _pass_seconds(size, hardware)


def _pass_seconds(size: ModelSize, hardware: HardwareProfile) -> float:
    machine = MACHINES[hardware.device]
    weights = (size.body_weights + size.head_weights) * _bytes(hardware)
    return (size.layers + 1) * machine.layer_seconds + weights / machine.weight_bytes


def _bytes(hardware: HardwareProfile) -> int:
    return 4 if hardware.dtype == "float32" else 2
