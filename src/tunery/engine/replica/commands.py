"""Builds the command lines and environment variables that start vLLM and the embedded engine."""

import json
import os
import sys
from pathlib import Path

from tunery.engine.card import ALLOCATOR
from tunery.engine.http import KEY_VARIABLE
from tunery.engine.replica.adapter_proof import write_adapter
from tunery.engine.replica.sizing import gpu_count
from tunery.engine.replica.vllm_models import adaptable_layers, model_options
from tunery.engine.replica.vllm_turns import BLOCK_TOKENS, VllmLimits, vllm_limits
from tunery.families.architecture import Architecture
from tunery.families.templates import template_of
from tunery.memory.dimensions import Dimensions
from tunery.memory.serving import EmbeddedPlan, VllmPlan, vllm_rank
from tunery.schemas.attempts import CACHE_TOKENS_VARIABLE, EngineSpec
from tunery.schemas.cards import Card
from tunery.schemas.inference import MAX_STOP_STRINGS
from tunery.schemas.models import CatalogEntry
from tunery.weights import model_folder, trained_modules

# FlashInfer compiles its kernels with nvcc when vLLM starts, and the image has no nvcc. Operators can override these.
WITHOUT_FLASHINFER = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
WITHOUT_DEEP_GEMM = {"VLLM_USE_DEEP_GEMM": "0"}  # it needs nvcc too, and vLLM would choose it for FP8 weights
# The attention backend to use on each GPU generation where vLLM would otherwise choose FlashInfer.
ATTENTION_BACKENDS = {7: "TRITON_ATTN", 10: "FLASH_ATTN"}
# Where a folder has files in Mistral's format too, vLLM prefers them, and their tokenizer refuses chat_template_kwargs.
TRANSFORMERS_FILES = {"tokenizer-mode": "hf", "config-format": "hf", "load-format": "safetensors"}
VLLM_EXTENSIONS = Path(__file__).parents[1] / "vllm_extensions"

# Where tenants share a vLLM, these keep one adapter's NaN from reaching another's sequences through the KV cache.
_CLEARED_BLOCKS = {
    "scheduler-cls": "tunery_cleared_blocks.scheduler",
    "worker-extension-cls": "tunery_cleared_blocks.WorkerExtension",
}


def engine_command(
    spec: EngineSpec,
    host: str,
    port: int,
    work: Path,
    plan: VllmPlan | EmbeddedPlan | None = None,
    card: Card | None = None,
) -> list[str]:
    """Return the command for a replica's engine, after writing the files that the command names into `work`.

    For vLLM this first downloads the model if it is not cached, which may take minutes.
    """
    entry = spec.base_model
    if plan:
        entry = entry.model_copy(update={"context_length": plan.context_length})
    if spec.engine == "embedded":
        entry_file = work / "entry.json"
        entry_file.write_text(entry.model_dump_json(), "utf-8")
        return [sys.executable, "-m", "tunery.engine.server", str(entry_file), host, str(port)]
    folder = model_folder(entry)
    on_cpu = entry.hardware.device == "cpu"
    vllm_plan = plan if isinstance(plan, VllmPlan) else None
    options: dict[str, object] = {
        "host": host,
        "port": port,
        "served-model-name": entry.id,
        "max-model-len": entry.context_length,
        "chat-template-content-format": "string",  # vLLM then renders chats as the embedded engine does
    }
    flags = ["enable-prompt-tokens-details"]
    if not on_cpu and (gpus := gpu_count()) > 1:
        options["tensor-parallel-size"] = gpus
    if chat_template := template_of(entry, folder):
        template = work / "chat_template.jinja"
        template.write_text(chat_template, "utf-8")
        options["chat-template"] = template
    if spec.max_adapters:
        flags.append("enable-lora")
        limits = vllm_limits(vllm_plan, spec.max_adapters)
        options |= {
            "max-lora-rank": vllm_rank(spec.max_rank),
            "max-loras": limits.adapter_slots,
            "max-cpu-loras": spec.max_adapters + 1,
            # An engine with adapters is shared by tenants, and the agent gives them turns within these limits.
            "scheduling-policy": "priority",
            "max-num-seqs": limits.sequences,
            "max-num-batched-tokens": limits.step_tokens,
            "long-prefill-token-threshold": min(limits.chunk_tokens, entry.context_length),  # vLLM refuses more
            "renderer-num-workers": 4,  # by default one thread tokenizes every tenant's prompts
            **_CLEARED_BLOCKS,
        }
        if on_cpu:
            # Each choice prefills again whatever of its prompt does not fill a block, and the default block is 128.
            options["block-size"] = BLOCK_TOKENS
            # vLLM's CPU kernels give a request with no adapter whichever adapter is in the last slot, which may be
            # another tenant's. So on a CPU the base model is served as an adapter that changes nothing.
            blank = write_adapter(work / "blank", *min(trained_modules(folder).items()), strength=0)
            # The real base model gets a name that no request uses, so that the blank adapter can have the entry's id.
            options |= {"served-model-name": ":bare", "lora-modules": f"{entry.id}={blank}"}
    if entry.serving_weights:  # a quantised copy often has an older chat template than the one that jobs train with
        options["tokenizer"] = folder
        folder = model_folder(entry.serving_weights)
    # vLLM keys its compile cache by the model's path, so the path of merged weights must be the same on every replica.
    if folder.parent == Path.cwd():
        folder = Path(folder.name)
    return _vllm_command(spec.vllm_command, folder, entry, options, flags, vllm_plan, card)


def rollout_command(
    program: str,
    entry: CatalogEntry,
    rank: int,
    port: int,
    tokens: int | None = None,
    plan: VllmPlan | None = None,
    card: Card | None = None,
    shared: VllmLimits | None = None,
    adapter_slots: int = 1,
    tensor_parallel: int = 1,
) -> list[str]:
    """Return the command for one of a training pool's vLLM servers. `plan` has the sizes for each of its GPUs.

    vLLM will not start without room for one sequence of its full context, so the context is cut to the job's `tokens`.
    `shared` has the limits within which a shared replica gives its tenants turns. A sole job has `adapter_slots`.
    """
    context = plan.context_length if plan else min(entry.context_length, max(256, tokens or entry.context_length))
    folder = model_folder(entry)
    options: dict[str, object] = {
        "host": "127.0.0.1",
        "port": port,
        "served-model-name": "base",
        "max-model-len": max(context, Dimensions.read(folder).least_context(entry.context_length)),
        "logprobs-mode": "processed_logprobs",  # after a schema's mask and temperature, as training computes them
        "max-lora-rank": vllm_rank(rank),
        "max-loras": shared.adapter_slots if shared else adapter_slots,
    }
    if tensor_parallel > 1:
        options["tensor-parallel-size"] = tensor_parallel
    if shared:
        options |= {
            "max-cpu-loras": shared.adapter_slots + 1,  # loading a new version then evicts none that is running
            "scheduling-policy": "priority",
            "max-num-seqs": shared.sequences,
            "max-num-batched-tokens": shared.step_tokens,
            "long-prefill-token-threshold": min(shared.chunk_tokens, context),
            **_CLEARED_BLOCKS,
        }
    return _vllm_command(program, folder, entry, options, ["enable-lora"], plan, card)


def _vllm_command(
    program: str,
    folder: Path,
    entry: CatalogEntry,
    options: dict[str, object],
    flags: list[str],
    plan: VllmPlan | None,
    card: Card | None,
) -> list[str]:
    hardware = entry.hardware
    # Without "generation-config", the model's own sampling defaults would fill in what a request leaves out.
    options = options | TRANSFORMERS_FILES | {"dtype": hardware.dtype, "generation-config": "vllm"}
    options |= model_options(model_folder(entry))
    # vLLM then enforces JSON schemas with the same masks as the embedded engine and the learner.
    options["structured-outputs-config"] = json.dumps({"backend": "guidance", "enable_in_reasoning": True})
    # With "language-model-only", a vision tower is neither loaded nor profiled.
    flags = [*flags, "disable-uvicorn-access-log", "language-model-only"]
    if "enable-lora" in flags and (layers := adaptable_layers(model_folder(entry))):
        options["lora-target-modules"] = layers
    if hardware.device == "cpu":
        flags.append("enforce-eager")
        options["worker-cls"] = "tunery_cpu_worker.Worker"
    else:  # from Hopper on, vLLM would compile FlashInfer's kernel for linear attention, whether or not there is nvcc
        options["gdn-prefill-backend"] = "triton"
    if plan:
        options |= {
            "gpu-memory-utilization": plan.memory_share,
            # Left to measure this for itself, vLLM would refuse a context that the plan has promised, and would fail
            # if a neighbour on the card freed memory meanwhile.
            "kv-cache-memory-bytes": plan.cache_bytes,
            "max-num-seqs": plan.sequences,
            "max-num-batched-tokens": plan.batched_tokens,
        }
    backends = {**ATTENTION_BACKENDS, **Architecture.read(model_folder(entry)).family.vllm_attention_backends}
    if card and card.generation in backends and hardware.dtype != "float32":
        options["attention-backend"] = backends[card.generation]
    arguments = []
    for name, value in options.items():
        arguments += [f"--{name}", *(value if isinstance(value, list) else [str(value)])]
    return [program, "serve", str(folder), *arguments, *(f"--{flag}" for flag in flags)]


def engine_environment(spec: EngineSpec, plan: VllmPlan | EmbeddedPlan | None = None) -> dict[str, str]:
    """Return the environment variables for a replica's engine."""
    if spec.engine == "vllm":
        return vllm_environment(spec.api_key)
    sizes = {CACHE_TOKENS_VARIABLE: str(plan.cache_tokens)} if plan else {}
    return {**_unless_set(ALLOCATOR), **sizes, KEY_VARIABLE: spec.api_key}


def vllm_environment(api_key: str) -> dict[str, str]:
    """Return the environment variables that vLLM needs, with `api_key` as the key that it will require."""
    return {
        **_unless_set(WITHOUT_FLASHINFER | WITHOUT_DEEP_GEMM),
        KEY_VARIABLE: api_key,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(VLLM_EXTENSIONS), os.environ.get("PYTHONPATH")])),
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_MAX_STOP_STRINGS": str(MAX_STOP_STRINGS),  # its default is 4
        "VLLM_NO_USAGE_STATS": "1",
        # vLLM's workers talk to each other over sockets, which must not face the network.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


def _unless_set(defaults: dict[str, str]) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
