"""Predicts how long sampling and learning take on a typical machine, from their arithmetic and memory traffic.

The predictions give the shape of the cost: how it grows with prompts, answers and rows. `calibration` scales them to
the speed that this installation has shown. The shape is the same on the fast path and the general path, which both read
a group's prompt once. It is too flat for the few unlisted architectures that cannot.

With several GPUs, each function predicts the time of the busiest one. None of that arithmetic has been measured.
"""

import math
from dataclasses import dataclass, replace

from tunery.schemas.estimates import ModelSize
from tunery.schemas.models import MAX_SAMPLED_ROWS, HardwareProfile
from tunery.schemas.pool_layouts import PoolLayout

ONE_RANK = PoolLayout()


@dataclass(frozen=True)
class Machine:
    """The speed of a typical machine."""

    flops: float  # floating-point operations a second
    weight_bandwidth: float  # bytes of weights read in a second
    cache_bandwidth: float  # bytes of KV cache attended to in a second, including any copying
    layer_seconds: float  # the fixed cost of running one layer, whatever its size
    start_seconds: float  # the time that a job takes to start
    peer_bandwidth: float  # bytes that a rank gathers in a second from others on its node
    network_bandwidth: float  # and from other nodes


# "cpu" is fitted to measurements on two cores. "cuda" is from an H100's data sheet, and has never been measured.
# The bandwidths between ranks are guesses: the loopback and 10 Gbit/s for "cpu", NVLink and 200 Gbit/s for "cuda".
MACHINES = {
    "cpu": Machine(
        flops=7.5e10,
        weight_bandwidth=6e9,
        cache_bandwidth=4e9,
        layer_seconds=1.5e-3,
        start_seconds=15,
        peer_bandwidth=2e9,
        network_bandwidth=1e9,
    ),
    "cuda": Machine(
        flops=3e14,
        weight_bandwidth=2e12,
        cache_bandwidth=3e11,
        layer_seconds=1.5e-3,
        start_seconds=60,
        peer_bandwidth=3e11,
        network_bandwidth=2e10,
    ),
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


def sampling_seconds(
    size: ModelSize, hardware: HardwareProfile, load: Load, max_tokens: int, layout: PoolLayout = ONE_RANK
) -> float:
    """Predict the time to prefill the prompts and decode all their answers.

    The samplers' replicas divide the prompts. Tensor parallelism divides all but the fixed cost of each layer. With no
    samplers, the leader samples alone, and gathers a sharded model for each pass.
    """
    if not layout.sampler_replicas:
        seconds, passes = _sampling_on_one_gpu(size, hardware, load, max_tokens)
        return seconds + passes * _gathering_seconds(size, hardware, layout)
    prompts = math.ceil(load.prompts / layout.sampler_replicas)
    busiest = replace(load, prompts=prompts, samples=math.ceil(load.samples * prompts / load.prompts))
    seconds, passes = _sampling_on_one_gpu(size, hardware, busiest, max_tokens)
    fixed = passes * (size.layers + 1) * MACHINES[hardware.device].layer_seconds
    at_work = min(layout.sampler_replicas, load.prompts) * layout.tensor_parallel
    return fixed + (seconds - fixed) / layout.tensor_parallel * _crowding(hardware, layout, at_work)


def _sampling_on_one_gpu(
    size: ModelSize, hardware: HardwareProfile, load: Load, max_tokens: int
) -> tuple[float, float]:
    """Return the seconds that sampling takes, and the number of its forward passes."""
    machine = MACHINES[hardware.device]
    batch_size = max(1, min(MAX_SAMPLED_ROWS, hardware.sampling_tokens // (load.longest_prompt + max_tokens)))
    batches = math.ceil(load.samples / batch_size)
    prefills = max(load.prompts, batches)
    prefill_seconds = _forward_seconds(size, hardware, load, prefills, load.mean_prompt, 1)
    # The prefill yields each answer's first token.
    decode_passes = batches * (load.longest_answer - 1)
    decoded_tokens = load.samples * (load.mean_answer - 1)
    decode_flops = decoded_tokens * 2 * (size.body_weights + size.head_weights)
    # On average, a token attends to half of its answer, and to a prompt whose KV cache its whole group shares.
    attended_tokens = load.longest_prompt * load.prompts / load.samples + load.mean_answer / 2
    cache_bytes = decoded_tokens * attended_tokens * 2 * size.layers * size.cache_width * _dtype_bytes(hardware)
    # A recurrent state is held in float32, and each token reads and writes it.
    cache_bytes += decoded_tokens * 2 * size.recurrent_state * 4
    seconds = (
        prefill_seconds
        + decode_passes * _pass_overhead_seconds(size, hardware, decoded_tokens / max(1, decode_passes))
        + decode_flops / machine.flops
        + cache_bytes / machine.cache_bandwidth
    )
    return seconds, _passes(hardware, load, prefills, load.mean_prompt) + decode_passes


def learning_seconds(
    size: ModelSize, hardware: HardwareProfile, load: Load, groups: float, layout: PoolLayout = ONE_RANK
) -> float:
    """Predict the time of one update that learns from `groups` of the load's groups.

    A group is packed as one sequence: its prompt, and then all its answers. If that is too long for one pass, the
    answers are divided among several sequences, each of which repeats the prompt. So they are if a rank would
    otherwise be idle.
    """
    answer_tokens = load.samples / load.prompts * load.mean_answer * load.distinct_share  # in one group
    room_for_answers = max(hardware.training_tokens - load.mean_prompt, load.mean_prompt / 2, load.mean_answer)
    sequences = max(1, math.ceil(answer_tokens / room_for_answers))
    if groups >= 1:
        sequences = max(sequences, min(int(layout.learner_ranks / groups), load.samples // load.prompts))
    head_tokens = answer_tokens / sequences
    length = load.mean_prompt + head_tokens
    return _learner_seconds(size, hardware, layout, load, groups * sequences, length, head_tokens, training=True)


def supervised_seconds(
    size: ModelSize, hardware: HardwareProfile, load: Load, training: bool, layout: PoolLayout = ONE_RANK
) -> float:
    """Predict the time of a supervised job's training step, or of its validation.

    The load's "prompt" is a whole conversation here, and its "answer" is the tokens in it that are trained on.
    """
    return _learner_seconds(size, hardware, layout, load, load.prompts, load.mean_prompt, load.mean_answer, training)


def busy_share(layout: PoolLayout, max_staleness: int, sampling: float, learning: float) -> float:
    """Return the time in which a pool works on a step, as a share of its sampling's and its learning's added up.

    The two overlap only if the job works ahead and the samplers have GPUs of their own.
    """
    overlaps = max_staleness and layout.sampler_replicas and sampling + learning
    return max(sampling, learning) / (sampling + learning) if overlaps else 1


def _learner_seconds(
    size: ModelSize,
    hardware: HardwareProfile,
    layout: PoolLayout,
    load: Load,
    sequences: float,
    length: float,
    head_tokens: float,
    training: bool,
) -> float:
    """Predict the time in which the learner's ranks, each with an equal part of the sequences, run them all.

    A sharded model is gathered for each forward and each backward pass. The adapter's traffic is too small to count.
    """
    own_sequences = min(sequences, math.ceil(sequences / layout.learner_ranks))
    computing = _forward_seconds(size, hardware, load, own_sequences, length, head_tokens)
    computing *= _crowding(hardware, layout, min(layout.learner_ranks, math.ceil(sequences)))
    gathering = _passes(hardware, load, own_sequences, length) * _gathering_seconds(size, hardware, layout)
    return _training_factor(hardware, length) * computing + 2 * gathering if training else computing + gathering


def _crowding(hardware: HardwareProfile, layout: PoolLayout, at_work: int) -> int:
    """Return how many times slower each of `at_work` processes is than one alone. On a CPU they share its cores."""
    return max(1, min(at_work, layout.per_node)) if hardware.device == "cpu" else 1


def _gathering_seconds(size: ModelSize, hardware: HardwareProfile, layout: PoolLayout) -> float:
    """Predict the time in which a rank fetches the shards of the model that it lacks. It is 0 if there are none."""
    machine = MACHINES[hardware.device]
    weight_bytes = (size.body_weights + size.other_experts_weights + size.head_weights) * _dtype_bytes(hardware)
    bandwidth = machine.peer_bandwidth if layout.ranks_per_copy <= layout.per_node else machine.network_bandwidth
    return weight_bytes * (1 - 1 / layout.ranks_per_copy) / bandwidth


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
    passes = _passes(hardware, load, sequences, length)
    tokens = passes * load.shared_prefix + sequences * max(1, length - load.shared_prefix)
    attention_flops = 2 * size.layers * size.attention_width * tokens / max(1, passes)  # for each token
    flops = tokens * (2 * size.body_weights + attention_flops) + sequences * head_tokens * 2 * size.head_weights
    return flops / MACHINES[hardware.device].flops + passes * _pass_overhead_seconds(
        size, hardware, tokens / max(1, passes)
    )


def _passes(hardware: HardwareProfile, load: Load, sequences: float, length: float) -> int:
    """Return how many passes it takes to run `sequences` sequences of `length` tokens."""
    unshared_length = max(1, length - load.shared_prefix)
    sequences_per_pass = max(1, (hardware.training_tokens - load.shared_prefix) // unshared_length)
    return math.ceil(sequences / sequences_per_pass)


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
