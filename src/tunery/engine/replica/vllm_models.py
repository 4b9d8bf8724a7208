"""Makes vLLM compute what transformers does, for the models on which the two would differ."""

import json
from pathlib import Path

from tunery.families.architecture import Architecture
from tunery.families.family import is_expert
from tunery.schemas.models import ADAPTER_WEIGHTS, tensor_names
from tunery.weights import linear_modules


def model_options(folder: Path) -> dict[str, object]:
    """Return the options that vLLM needs for the model in this folder."""
    config = json.loads((folder / "config.json").read_bytes())
    architecture = Architecture.of(config)
    family = architecture.family
    changes = family.vllm_config_changes and family.vllm_config_changes(architecture.text_config(config).values)
    overrides = {"text_config": changes} if architecture.has_vision else changes
    return {**family.vllm_options, **({"hf-overrides": json.dumps(overrides)} if changes else {})}


def adaptable_layers(folder: Path) -> list[str]:
    """Return the last part of the name of each linear layer that vLLM should have room to adapt.

    Left to itself, vLLM gives every adapter slot room for the output head, and for each expert of a mixture of experts.
    For the experts of Qwen3-30B-A3B, that is 6 GiB a slot at rank 64.
    """
    layers = [*linear_modules(folder), *copied_layers(folder).values()]
    return sorted({name.rpartition(".")[2] for name in layers if not is_expert(name)})


def copied_layers(folder: Path) -> dict[str, str]:
    """Return the layers of which vLLM holds a second copy, each with that copy's name. See `Family.vllm_copies`."""
    layers = linear_modules(folder)
    copies = {
        layer: layer.removesuffix(original) + second
        for original, second in Architecture.read(folder).family.vllm_copies.items()
        for layer in layers
        if layer.endswith(original)
    }
    return {layer: second for layer, second in copies.items() if second not in layers}


def adapt_copies(copies: dict[str, str], adapter: Path) -> None:
    """Rewrite the adapter in this folder, so that it changes each copy of a layer as it changes that layer."""
    if not copies:
        return
    from safetensors.torch import load, save_file  # it needs torch, which most agents do without

    tensors = load((adapter / ADAPTER_WEIGHTS).read_bytes())
    for layer, second in copies.items():
        for name, second_name in zip(tensor_names(layer), tensor_names(second), strict=True):
            if name in tensors:
                tensors[second_name] = tensors[name].clone()
    save_file(tensors, adapter / ADAPTER_WEIGHTS)
