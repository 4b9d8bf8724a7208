"""How each kind of engine is started."""

import json
import sys

from tunery.engine.http import KEY_VARIABLE
from tunery.schemas.attempts import EngineSpec
from tunery.schemas.models import MAX_RANK
from tunery.weights import model_folder

ADAPTERS_IN_A_BATCH = 8


def engine_command(spec: EngineSpec, host: str, port: int) -> list[str]:
    """For vLLM this fills the model cache first, which may take minutes."""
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
        "max-cpu-loras": spec.max_adapters,
        # These three make it sample and render as the embedded engine and training do.
        "generation-config": "vllm",
        "chat-template-content-format": "string",
        "default-chat-template-kwargs": json.dumps({"enable_thinking": False}),
    }
    flags = ["enable-lora", "enable-prompt-tokens-details", "disable-uvicorn-access-log"]
    flags += ["enforce-eager"] if entry.hardware.device == "cpu" else []
    arguments = [part for name, value in options.items() for part in (f"--{name}", str(value))]
    return [spec.vllm_command, "serve", str(model_folder(entry)), *arguments, *(f"--{flag}" for flag in flags)]


def engine_environment(spec: EngineSpec) -> dict[str, str]:
    return {
        KEY_VARIABLE: spec.api_key,
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        # Its workers talk to each other over sockets, which must not face the network.
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
