"""How each kind of engine is started."""

import json
import sys
from pathlib import Path

import numpy
from safetensors.numpy import save_file

from tunery.engine.http import KEY_VARIABLE
from tunery.schemas.attempts import EngineSpec
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, MAX_RANK
from tunery.weights import linear_modules, model_folder

ADAPTERS_IN_A_BATCH = 8


def engine_command(spec: EngineSpec, host: str, port: int, work: Path) -> list[str]:
    """For vLLM this fills the model cache first, which may take minutes, and may write in `work`."""
    entry = spec.base_model
    if spec.engine == "embedded":
        return [sys.executable, "-m", "tunery.engine.server", entry.model_dump_json(), host, str(port)]
    options = {
        "host": host,
        "port": port,
        "served-model-name": entry.id,
        "dtype": entry.hardware.dtype,
        "max-model-len": entry.context_length,
        "max-lora-rank": MAX_RANK,
        "max-loras": min(ADAPTERS_IN_A_BATCH, spec.max_adapters),
        "max-cpu-loras": spec.max_adapters + 1,
        # These three make it sample and render as the embedded engine and training do.
        "generation-config": "vllm",
        "chat-template-content-format": "string",
        "default-chat-template-kwargs": json.dumps({"enable_thinking": False}),
    }
    flags = ["enable-lora", "enable-prompt-tokens-details", "disable-uvicorn-access-log"]
    folder = model_folder(entry)
    if entry.hardware.device == "cpu":
        # vLLM's CPU kernels give a request with no adapter whichever adapter is in the last slot, another
        # tenant's perhaps. So there the base model's name belongs to an adapter that changes nothing.
        options |= {"served-model-name": ":bare", "lora-modules": f"{entry.id}={_blank_adapter(folder, work)}"}
        flags.append("enforce-eager")
    arguments = [part for name, value in options.items() for part in (f"--{name}", str(value))]
    return [spec.vllm_command, "serve", str(folder), *arguments, *(f"--{flag}" for flag in flags)]


def engine_environment(spec: EngineSpec) -> dict[str, str]:
    return {
        KEY_VARIABLE: spec.api_key,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        # Its workers talk to each other over sockets, which must not face the network.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def _blank_adapter(model: Path, work: Path) -> Path:
    name, (outputs, inputs) = min(linear_modules(model).items())
    shapes = {
        f"base_model.model.{name}.lora_A.weight": (1, inputs),
        f"base_model.model.{name}.lora_B.weight": (outputs, 1),
    }
    (folder := work / "blank").mkdir()
    save_file({key: numpy.zeros(shape, numpy.float32) for key, shape in shapes.items()}, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": 1, "lora_alpha": 1, "target_modules": [name]}))
    return folder
