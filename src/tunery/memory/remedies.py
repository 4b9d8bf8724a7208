"""Explains why a training job does not fit in its memory, and what would make it fit."""

from dataclasses import replace

from tunery.memory.budget import Capacity, DoesNotFitError, largest_that_fits, refusal
from tunery.memory.demand import JobFootprints, TrainingDemand, learner_room
from tunery.memory.footprints import (
    COLLECTIVE_BYTES,
    usable,
)

# A refusal's remedies leave room for a prompt of this length, until the dataset's own have been measured.
ASSUMED_PROMPT_TOKENS = 512


def job_refusal(job: JobFootprints, capacity: Capacity, longest_that_fits: int) -> DoesNotFitError:
    """Return the error for a job that does not fit. Each remedy that it names is enough by itself.

    Before the dataset has been read, the remedies leave room for a prompt, or the job would be refused again then.
    """
    demand = job.demand
    measured = demand.longest_prompt > 0
    if not measured:
        room_in_context = demand.entry.context_length - demand.longest_answer
        demand = replace(demand, longest_prompt=min(ASSUMED_PROMPT_TOKENS, room_in_context))
    settings = demand.settings
    device = demand.entry.hardware.device
    advice = []
    param = "model"
    answer = demand.longest_answer
    if answer and longest_that_fits > demand.longest_prompt:
        advice.append(f"lower max_completion_tokens to {longest_that_fits - demand.longest_prompt:,}")
        param = "max_completion_tokens"
    if measured and longest_that_fits > answer:
        advice.append(f"keep {'prompts' if answer else 'conversations'} within {longest_that_fits - answer:,} tokens")

    def bytes_with(**changes: int) -> int:
        shards = 1 if "base_bits" in changes else demand.shards  # quantised weights are never sharded
        smaller_job = JobFootprints(replace(demand, settings=settings.model_copy(update=changes), shards=shards))
        return smaller_job.resident + smaller_job.one_sequence(demand.longest)

    room = learner_room(capacity, device)
    rank = largest_that_fits(lambda rank: bytes_with(lora_rank=rank), room, settings.lora_rank)
    if rank and not demand.warm_start:
        advice.append(f"lower lora_rank to {rank}")
    if bits := next((bits for bits in (8, 4) if bytes_with(base_bits=bits) <= room), None):
        advice.append(f"set base_bits to {bits}")
    assumed = "" if measured else f" (allowing {demand.longest_prompt} for a row)"
    if gpus := _gpus_to_shard_over(demand, capacity):
        advice.append(f"ask the operator to train it on {gpus} GPUs")
    weights = f"weights in {settings.base_bits} bits" if demand.hardware.quantises else "weights"
    parts = {
        f"its share of the {weights}" if demand.shards > 1 else weights: job.weights,
        f"an adapter of rank {settings.lora_rank} and its optimiser": job.adapter,
        f"a sequence of {demand.longest:,} tokens{assumed}": job.one_sequence(demand.longest),
    }
    if capacity.pool.count > 1 and COLLECTIVE_BYTES[device]:
        parts["NCCL"] = COLLECTIVE_BYTES[device]
    return refusal(f"Training {demand.entry.id}", parts, capacity, device, [*advice, "choose a smaller model"], param)


def _gpus_to_shard_over(demand: TrainingDemand, capacity: Capacity) -> int | None:
    """Return how many GPUs like these would have room for a job, if up to 16 would."""
    if demand.hardware.device != "cuda" or demand.hardware.quantises:
        return None
    room = usable(capacity.bytes, "cuda") - COLLECTIVE_BYTES["cuda"]
    for gpus in (2, 4, 8, 16):
        job = JobFootprints(replace(demand, shards=gpus))
        if gpus > capacity.pool.count and job.resident + job.one_sequence(demand.longest) <= room:
            return gpus
    return None
