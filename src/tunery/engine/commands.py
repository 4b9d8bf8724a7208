"""How each kind of engine is started."""

import json
import os
import sys
from pathlib import Path

import numpy
from safetensors.numpy import save_file

from tunery.engine.http import KEY_VARIABLE
from tunery.schemas.attempts import GPUS_VARIABLE, EngineSpec
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MAX_RANK, CatalogEntry, tensor_names
from tunery.weights import linear_modules, model_folder

ADAPTERS_IN_A_BATCH = 8
ROLLOUT_MEMORY_SHARE = 0.45  # both hold the weights; the learner has the rest for its activations


def engine_command(spec: EngineSpec, host: str, port: int, work: Path) -> list[str]:
    """It writes in `work`. For vLLM it fills the model cache first, which may take minutes."""
    entry = spec.base_model
    if spec.engine == "embedded":
        (entry_file := work / "entry.json").write_text(entry.model_dump_json(), "utf-8")
        return [sys.executable, "-m", "tunery.engine.server", str(entry_file), host, str(port)]
    folder, on_cpu = model_folder(entry), entry.hardware.device == "cpu"
    options: dict[str, object] = {
        "host": host,
        "port": port,
        "served-model-name": entry.id,
        "dtype": entry.hardware.dtype,
        "max-model-len": entry.context_length,
        # These three make it sample, render and constrain as the embedded engine does.
        "generation-config": "vllm",
        "chat-template-content-format": "string",
        "structured-outputs-config": json.dumps({"backend": "guidance"}),
    }
    flags = ["enable-prompt-tokens-details", "disable-uvicorn-access-log", *(["enforce-eager"] if on_cpu else [])]
    if not on_cpu and (gpus := int(os.environ.get(GPUS_VARIABLE, 1))) > 1:
        options["tensor-parallel-size"] = gpus
    if entry.chat_template:
        (template := work / "chat_template.jinja").write_text(entry.chat_template, "utf-8")
        options["chat-template"] = template
    if spec.max_adapters:
        flags.append("enable-lora")
        options |= {
            "max-lora-rank": MAX_RANK,
            "max-loras": min(ADAPTERS_IN_A_BATCH, spec.max_adapters),
            "max-cpu-loras": spec.max_adapters + 1,
        }
    if spec.max_adapters and on_cpu:
        # vLLM's CPU kernels give a request with no adapter whichever adapter is in the last slot, another
        # tenant's perhaps. So there the base model's name belongs to an adapter that changes nothing.
        options |= {"served-model-name": ":bare", "lora-modules": f"{entry.id}={_blank_adapter(folder, work)}"}
    return _vllm(spec.vllm_command, folder, options, flags)


def rollout_command(program: str, entry: CatalogEntry, rank: int, port: int, tokens: int | None = None) -> list[str]:
    """A vLLM for one job's rollouts, on the device that it shares with the learner.

    It will not start without room for one sequence of `tokens`, so that is kept to what the job needs.
    """
    on_cpu = entry.hardware.device == "cpu"
    options: dict[str, object] = {
        "host": "127.0.0.1",
        "port": port,
        "served-model-name": "base",
        "dtype": entry.hardware.dtype,
        "max-model-len": min(entry.context_length, max(256, tokens or entry.context_length)),
        "generation-config": "vllm",
        "logprobs-mode": "processed_logprobs",  # after temperature, as the learner's are
        "max-lora-rank": next(ceiling for ceiling in (8, 16, 32, MAX_RANK) if rank <= ceiling),
        **({} if on_cpu else {"gpu-memory-utilization": ROLLOUT_MEMORY_SHARE}),
    }
    flags = ["enable-lora", "disable-uvicorn-access-log", *(["enforce-eager"] if on_cpu else [])]
    return _vllm(program, model_folder(entry), options, flags)


def _vllm(program: str, folder: Path, options: dict[str, object], flags: list[str]) -> list[str]:
    arguments = [part for name, value in options.items() for part in (f"--{name}", str(value))]
    return [program, "serve", str(folder), *arguments, *(f"--{flag}" for flag in flags)]


def engine_environment(spec: EngineSpec) -> dict[str, str]:
    return keyed_environment(spec.api_key)


def keyed_environment(api_key: str) -> dict[str, str]:
    return {
        KEY_VARIABLE: api_key,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        # Its workers talk to each other over sockets, which must not face the network.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _blank_adapter(model: Path, work: Path) -> Path:
    name, (outputs, inputs) = min(linear_modules(model).items())
    shapes = dict(zip(tensor_names(name), [(1, inputs), (outputs, 1)], strict=True))
    (folder := work / "blank").mkdir()
    save_file({key: numpy.zeros(shape, numpy.float32) for key, shape in shapes.items()}, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": 1, "lora_alpha": 1, "target_modules": [name]}))
    return folder
