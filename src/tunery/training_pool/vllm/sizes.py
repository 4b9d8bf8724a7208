"""The sizes that a training pool's vLLM servers are started with, and that its sampler keeps within."""

from dataclasses import dataclass

from tunery.engine.replica.commands import rollout_command
from tunery.engine.replica.vllm_turns import VllmLimits
from tunery.memory.serving import ADAPTERS_IN_A_BATCH, VllmPlan
from tunery.schemas.attempts import TrainingPoolSpec
from tunery.schemas.cards import Card

# On a CPU vLLM has no plan, and these stand in for one.
CPU_SEQUENCES = 36  # of a shared replica
CPU_SOLE_SEQUENCES = 128
CPU_STEP_TOKENS = 512


@dataclass(frozen=True)
class Sizes:
    """What the leader's memory plan says of each vLLM server. On a CPU there is no `plan` and no `card`."""

    context_length: int
    plan: VllmPlan | None = None
    card: Card | None = None


def highest_rank(spec: TrainingPoolSpec) -> int:
    return spec.sole_job.hyperparameters.lora_rank if spec.sole_job else spec.max_rank


def server_limits(spec: TrainingPoolSpec, plan: VllmPlan | None) -> VllmLimits:
    """Return how much may be sent to one server at once."""
    if job := spec.sole_job:
        # A sole job has no neighbours, so it may send more than vLLM runs, and vLLM never waits for the next request.
        # The rest wait on the leader, for whichever server has room first.
        sequences = (plan.sequences if plan else CPU_SOLE_SEQUENCES) * 5 // 4
        slots = plan.adapter_slots if plan else job.hyperparameters.max_staleness + 1
        return VllmLimits(sequences, 0, 0, 0, 0, 0, adapter_slots=slots)
    step_tokens = plan.batched_tokens if plan else CPU_STEP_TOKENS
    return VllmLimits(
        sequences=plan.sequences if plan else CPU_SEQUENCES,
        reserved_sequences=plan.reserved_sequences if plan else CPU_SEQUENCES // 9,
        step_tokens=step_tokens,
        chunk_tokens=step_tokens // 4,
        long_prompt_tokens=0,  # answers are not streamed, so the end of a prefill is not seen, and none is counted
        long_prefills=0,
        adapter_slots=plan.adapter_slots if plan else min(ADAPTERS_IN_A_BATCH, spec.max_adapters),
    )


def server_command(spec: TrainingPoolSpec, sizes: Sizes, tensor_parallel: int, port: int) -> list[str]:
    """Return the command for one server. This first downloads the model if it is not cached."""
    job = spec.sole_job
    tokens = sizes.context_length
    if job and job.longest_prompt and not job.open_ended:
        tokens = job.longest_prompt + job.hyperparameters.max_completion_tokens
    limits = server_limits(spec, sizes.plan)
    return rollout_command(
        spec.vllm_command or "",
        spec.base_model,
        highest_rank(spec),
        port,
        tokens,
        sizes.plan,
        sizes.card,
        shared=None if job else limits,
        adapter_slots=limits.adapter_slots,
        tensor_parallel=tensor_parallel,
    )
