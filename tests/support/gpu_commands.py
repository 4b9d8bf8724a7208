"""Every kind of command line that Tunery gives vLLM on a GPU, and a script that has vLLM's own parser read them."""

import itertools
import os
from contextlib import suppress
from unittest.mock import patch

from tests.support import tiny
from tunery.catalog.shipped import DIMENSIONS, SHIPPED
from tunery.engine.replica.commands import engine_command, vllm_environment
from tunery.memory.budget import Capacity, DoesNotFitError
from tunery.memory.demand import TrainingDemand
from tunery.memory.footprints import GIB
from tunery.memory.serving import plan_vllm
from tunery.memory.shared_training import SharedDemand, plan_shared
from tunery.memory.training import plan_training
from tunery.schemas.attempts import GPUS_VARIABLE, EngineSpec, SoleJob, TrainingPoolSpec
from tunery.schemas.cards import Card
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.pool_layouts import ONE_GPU, PoolGpus
from tunery.training_pool.vllm.sizes import Sizes, server_command

# This script reads {"commands": ..., "variables": ...} as JSON.
# With no GPU, vLLM can build its parser only for another platform, so the script selects the CPU's.
PARSE = """
import json, sys
import vllm.envs, vllm.platforms
from vllm.platforms.cpu import CpuPlatform
vllm.platforms.current_platform = CpuPlatform()
from vllm.config import AttentionConfig, LoRAConfig, SchedulerConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.utils.argparse_utils import FlexibleArgumentParser

given, parser, serve = json.load(sys.stdin), FlexibleArgumentParser(allow_abbrev=False), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for command in given["commands"]:
    serve.validate(parsed := parser.parse_args(command[1:]))
    engine = AsyncEngineArgs.from_cli_args(parsed)
    AttentionConfig(backend=engine.attention_backend)
    LoRAConfig(max_lora_rank=engine.max_lora_rank, max_loras=engine.max_loras, max_cpu_loras=engine.max_cpu_loras)
    SchedulerConfig(
        max_model_len=engine.max_model_len,
        is_encoder_decoder=False,
        max_num_seqs=engine.max_num_seqs,
        max_num_batched_tokens=engine.max_num_batched_tokens,
        long_prefill_token_threshold=engine.long_prefill_token_threshold,
    )
    assert 0 < engine.gpu_memory_utilization < 1
unknown = {name for name in given["variables"] if name.startswith("VLLM_")} - set(vllm.envs.environment_variables)
assert not unknown, unknown
print("accepted", len(given["commands"]))
"""


def card(gigabytes, generation=9):
    return Card(
        name="a", driver="580.1", total_bytes=gigabytes * GIB, free_bytes=gigabytes * GIB, generation=generation
    )


def for_the_parser(work):
    """Return the input of the PARSE script."""
    return {"commands": list(_commands(work)), "variables": [*vllm_environment("key"), "VLLM_CACHE_ROOT"]}


def _commands(work):
    tiny.build(work)
    shipped = [entry for entry in SHIPPED if entry.id.startswith("Qwen/Qwen3-")]
    for entry, (gigabytes, generation) in itertools.product(shipped, [(22, 8), (32, 7), (80, 9), (180, 10)]):
        model = DIMENSIONS[entry.source]
        gpu = card(gigabytes, generation)
        entry = entry.model_copy(update={"source": str(work)})
        variants = [(32, 1, entry), (1, 2, entry.model_copy(update={"chat_template": "{{ messages }}"}))]
        variants.append((32, 1, entry.model_copy(update={"context_length": 256})))
        variants += [
            (0, 1, entry.in_precision(precision)) for precision in ["float16", *["float32"] * (gigabytes >= 80)]
        ]
        for adapters, gpus, served in variants:
            spec = EngineSpec(base_model=served, engine="vllm", vllm_command="vllm", api_key="", max_adapters=adapters)
            try:
                plan = plan_vllm(served, model, Capacity(gpu.total_bytes, gpus), adapters)
            except DoesNotFitError:  # the largest models need the largest GPUs
                continue
            with patch.dict(os.environ, {GPUS_VARIABLE: str(gpus)}):
                yield engine_command(spec, "127.0.0.1", 8000, work, plan, gpu)
        for spec, plan in _pools(entry, model, gpu):
            yield server_command(spec, Sizes(plan.context_length, plan.vllm, gpu), plan.layout.tensor_parallel, 8000)


def _pools(entry, model, gpu):
    """Yield the spec and the plan of sole and shared replicas that have a vLLM, on one GPU and on several."""
    shared = TrainingPoolSpec(base_model=entry, key="", vllm_command="vllm", max_rank=64, max_adapters=8)
    several = [PoolGpus(per_node=8), PoolGpus(nodes=2, per_node=4, for_samplers=4, sampler_replicas=2)]
    for gpus in [ONE_GPU, *several]:
        capacity = Capacity(gpu.total_bytes, pool=gpus)
        for rank, max_staleness in [(1, 0), (16, 2), (33, 0)]:
            settings = Hyperparameters(lora_rank=rank, max_staleness=max_staleness)
            job = SoleJob(
                method="reinforcement", hyperparameters=settings, longest_prompt=700, open_ended=False, warm_start=False
            )
            with suppress(DoesNotFitError):
                if (plan := plan_training(TrainingDemand.of(entry, model, job), capacity, with_vllm=True)).vllm:
                    yield shared.model_copy(update={"sole_job": job}), plan
        with suppress(DoesNotFitError):
            if (plan := plan_shared(SharedDemand(entry, model, 16, 64, 8, with_vllm=True), capacity)).vllm:
                yield shared, plan
