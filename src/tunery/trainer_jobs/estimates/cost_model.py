"""Predicts how long sampling and learning take on a typical machine, from their arithmetic and memory traffic.

The predictions give the shape of the cost: how it grows with prompts, answers and rows. `calibration` scales them to
the speed that this installation has shown. The shape is the same on the fast path and the general path, which both read
a group's prompt once. It is too flat for the few unlisted architectures that cannot.
"""

import math
from dataclasses import dataclass

from tunery.schemas.estimates import ModelSize
from tunery.schemas.models import MAX_SAMPLED_ROWS, HardwareProfile


@dataclass(frozen=True)
class Machine:
    """The speed of a typical machine."""

    flops: float  # floating-point operations a second
    weight_bandwidth: float  # bytes of weights read in a second
    cache_bandwidth: float  # bytes of KV cache attended to in a second, including any copying
    layer_seconds: float  # the fixed cost of running one layer, whatever its size
    start_seconds: float  # the time that a job takes to start


# "cpu" is fitted to measurements on two cores. "cuda" is from an H100's data sheet, and has never been measured.
MACHINES = {
    "cpu": Machine(flops=7.5e10, weight_bandwidth=6e9, cache_bandwidth=4e9, layer_seconds=1.5e-3, start_seconds=15),
    "cuda": Machine(flops=3e14, weight_bandwidth=2e12, cache_bandwidth=3e11, layer_seconds=1.5e-3, start_seconds=60),
}
# Expanding quantised weights and then using them moves about this many times their expanded size through memory.
QUANTISED_READS = 5


@dataclass(frozen=True)
class Load:
    """The amount of work in one training step or one validation. Lengths are in tokens."""

    prompts: int
    samples: int  # the number of answers to all the prompts together
    mean_prompt: float
    longest_prompt: float
    mean_answer: float
    longest_answer: float
    shared_prefix: float = 0  # the length of the prefix that all the prompts have in common
    distinct_share: float = 1  # the share of a group's answer tokens that is left when common prefixes count once


def sampling_seconds(size: ModelSize, hardware: HardwareProfile, load: Load, max_tokens: int) -> float:
    """Predict the time to prefill the prompts and decode all their answers."""
    machine = MACHINES[hardware.device]
    batch_size = max(1, min(MAX_SAMPLED_ROWS, hardware.sampling_tokens // (load.longest_prompt + max_tokens)))
    batches = math.ceil(load.samples / batch_size)
    prefill_seconds = _forward_seconds(size, hardware, load, max(load.prompts, batches), load.mean_prompt, 1)
    # The prefill yields each answer's first token.
    decode_passes = batches * (load.longest_answer - 1)
    decoded_tokens = load.samples * (load.mean_answer - 1)
    decode_flops = decoded_tokens * 2 * (size.body_weights + size.head_weights)
    # On average, a token attends to half of its answer, and to a prompt whose KV cache its whole group shares.
    attended_tokens = load.longest_prompt * load.prompts / load.samples + load.mean_answer / 2
    cache_bytes = decoded_tokens * attended_tokens * 2 * size.layers * size.cache_width * _dtype_bytes(hardware)
    # A recurrent state is held in float32, and each token reads and writes it.
    cache_bytes += decoded_tokens * 2 * size.recurrent_state * 4
    return (
        prefill_seconds
        + decode_passes * _pass_overhead_seconds(size, hardware, decoded_tokens / max(1, decode_passes))
        + decode_flops / machine.flops
        + cache_bytes / machine.cache_bandwidth
    )


def learning_seconds(size: ModelSize, hardware: HardwareProfile, load: Load, groups: float) -> float:
    """Predict the time of one update that learns from `groups` of the load's groups.

    A group is packed as one sequence: its prompt, and then all its answers. If that is too long for one pass, the
    answers are divided among several sequences, each of which repeats the prompt.
    """
    answer_tokens = load.samples / load.prompts * load.mean_answer * load.distinct_share  # in one group
    room_for_answers = max(hardware.training_tokens - load.mean_prompt, load.mean_prompt / 2, load.mean_answer)
    sequences = math.ceil(answer_tokens / room_for_answers)
    head_tokens = answer_tokens / sequences
    length = load.mean_prompt + head_tokens
    return _training_factor(hardware, length) * _forward_seconds(
        size, hardware, load, groups * sequences, length, head_tokens
    )


def supervised_seconds(size: ModelSize, hardware: HardwareProfile, load: Load, training: bool) -> float:
    """Predict the time of a supervised job's training step, or of its validation.

    The load's "prompt" is a whole conversation here, and its "answer" is the tokens in it that are trained on.
    """
    seconds = _forward_seconds(size, hardware, load, load.prompts, load.mean_prompt, load.mean_answer)
    return seconds * (_training_factor(hardware, load.mean_prompt) if training else 1)


def _training_factor(hardware: HardwareProfile, length: float) -> float:
    """Return the cost of a forward and a backward pass, as a multiple of the forward pass alone.

    The base model's weights take no gradient, so the backward pass costs little more than the forward pass.
    Activation checkpointing adds a second forward pass.
    """
    recomputes = hardware.activation_checkpointing and max(length, hardware.training_tokens) > hardware.recompute_above
    return 3.3 if recomputes else 2.3


def _forward_seconds(
    size: ModelSize, hardware: HardwareProfile, load: Load, sequences: float, length: float, head_tokens: float
) -> float:
    """Predict the time to run `sequences` sequences of `length` tokens forward through the model.

    The load's shared prefix is computed once in each pass. Only `head_tokens` of each sequence need logits, and so go
    through the output head.
    """
    unshared_length = max(1, length - load.shared_prefix)
    sequences_per_pass = max(1, (hardware.training_tokens - load.shared_prefix) // unshared_length)
    passes = math.ceil(sequences / sequences_per_pass)
    tokens = passes * load.shared_prefix + sequences * unshared_length
    attention_flops = 2 * size.layers * size.attention_width * tokens / max(1, passes)  # for each token
    flops = tokens * (2 * size.body_weights + attention_flops) + sequences * head_tokens * 2 * size.head_weights
    return flops / MACHINES[hardware.device].flops + passes * _pass_overhead_seconds(
        size, hardware, tokens / max(1, passes)
    )


def _pass_overhead_seconds(size: ModelSize, hardware: HardwareProfile, tokens: float) -> float:
    """Return the fixed cost of a forward pass, which runs each layer and reads each weight that any token uses."""
    machine = MACHINES[hardware.device]
    reads = QUANTISED_READS if hardware.quantises else 1
    unused_share = math.pow(1 - size.active_experts_share, max(0, tokens - 1))  # of the other experts
    if hardware.quantises:  # every expert is expanded, whether or not a token passes through it
        unused_share = 0
    body_weights = size.body_weights + (1 - unused_share) * size.other_experts_weights
    weight_bytes = (reads * body_weights + size.head_weights) * _dtype_bytes(hardware)
    return (size.layers + 1) * machine.layer_seconds + weight_bytes / machine.weight_bandwidth


def _dtype_bytes(hardware: HardwareProfile) -> int:
    return 4 if hardware.dtype == "float32" else 2
