"""Says whether vLLM has a model's architecture with LoRA: `python tunery_model_check.py FOLDER`, in vLLM's Python.

Its last line of output is JSON: the reason that it has not, or null. Any other failure is a traceback, and no answer.
"""

import json
import os
import sys

from vllm import __version__
from vllm.config import ModelConfig
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.model_executor.models import ModelRegistry, supports_lora
from vllm.transformers_utils.config import get_config


def obstacle(folder: str) -> str | None:
    try:
        config = get_config(folder, trust_remote_code=False, config_format="hf")
    except ValueError:
        return f"release {__version__} cannot read its config.json"
    name = (config.architectures or [config.model_type])[0]
    # The registry's own lookups take a module that cannot be imported here for an architecture that does not exist.
    model_class = ModelRegistry.models.get(name, ModelRegistry.models["TransformersForCausalLM"]).load_model_cls()
    if name not in ModelRegistry.models:
        try:
            unquantised = {"quantization_config": None}
            model_class = get_model_cls(ModelConfig(folder, config_format="hf", hf_overrides=unquantised))
        except ValueError:
            return f"release {__version__} has no {name}, and cannot run transformers' code for it"
    return None if supports_lora(model_class) else f"release {__version__} cannot apply adapters to {name}"


if __name__ == "__main__":
    print(f"\n{json.dumps(obstacle(sys.argv[1]))}", flush=True)
    os._exit(0)  # tearing torch down takes seconds, and may print
