"""Checks that vLLM really applies an adapter to each kind of layer.

vLLM loads a tensor whose name matches none of its modules without complaint, and then answers as the base model.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import httpx
import numpy
from safetensors import safe_open
from safetensors.numpy import save_file

from tunery.families.family import is_expert, layer_kind
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS, tensor_names

PROMPT = [11, 23, 5, 42, 17, 8, 31, 2]  # token ids that every vocabulary has
# An ignored adapter adds exact zeros, so anything above rounding shows that it was applied.
MIN_CHANGE = 1e-4


def ignored_kinds(engine: httpx.Client, layers: Mapping[str, tuple[int, int]], work: Path) -> set[str]:
    """Load a test adapter for one layer of each kind, and return the kinds whose adapter changed no logprob.

    The experts of a mixture of experts always count as ignored, since vLLM is started with no room for their adapters.
    """
    examples = {layer_kind(name): name for name in sorted(layers, reverse=True)}
    ignored = set(filter(is_expert, examples))
    examples = {kind: name for kind, name in examples.items() if kind not in ignored}
    baseline = None
    for number, (kind, name) in enumerate(sorted(examples.items())):
        shape = layers[name]
        baseline = baseline or _logprobs(engine, write_adapter(work / f"proof-blank-{number}", name, shape, 0))
        adapted = _logprobs(engine, write_adapter(work / f"proof-{number}", name, shape, 1))
        if not adapted:  # vLLM joins some layers into one, and may refuse an adapter for only the last of them
            parent = name.rpartition(".")[0]
            siblings = {other: layers[other] for other in layers if other.rpartition(".")[0] == parent}
            adapted = _logprobs(engine, write_adapter(work / f"proof-joined-{number}", name, shape, 1, siblings))
        if not (adapted and baseline) or all(abs(a - b) < MIN_CHANGE for a, b in zip(adapted, baseline, strict=False)):
            ignored.add(kind)
    return ignored


def kinds_in(adapter: Path) -> set[str]:
    """Return the kinds of layer that the adapter in this folder changes."""
    with safe_open(adapter / ADAPTER_WEIGHTS, "numpy") as tensors:
        names: Iterable[str] = tensors.keys()
    return {layer_kind(name.removeprefix("base_model.model.").rpartition(".lora_")[0]) for name in names}


def write_adapter(
    folder: Path,
    layer: str,
    shape: tuple[int, int],
    strength: float,
    unchanged: Mapping[str, tuple[int, int]] | None = None,
) -> Path:
    """Write a random adapter of rank 1 for one layer. At strength 0 it changes nothing.

    It also has matrices for the other layers in `unchanged`, at strength 0.
    """
    layers = {**(unchanged or {}), layer: shape}
    generator = numpy.random.default_rng(0)
    tensors = {}
    for name, (outputs, inputs) in layers.items():
        down, up = tensor_names(name)
        tensors[down] = generator.normal(0, inputs**-0.5, (1, inputs)).astype(numpy.float32)
        tensors[up] = generator.normal(0, strength if name == layer else 0, (outputs, 1)).astype(numpy.float32)
    folder.mkdir(parents=True)
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"r": 1, "lora_alpha": 1, "target_modules": list(layers)}))
    return folder


def _logprobs(engine: httpx.Client, adapter: Path) -> list[float] | None:
    """Return the likeliest next tokens' log-probabilities, or None if vLLM refuses the adapter."""
    identity = {"lora_name": adapter.name}
    if not engine.post("/v1/load_lora_adapter", json=identity | {"lora_path": str(adapter)}).is_success:
        return None
    request = {"model": adapter.name, "prompt": PROMPT, "max_tokens": 1, "logprobs": 5, "seed": 0}
    choice = engine.post("/v1/completions", json=request).raise_for_status().json()["choices"][0]
    engine.post("/v1/unload_lora_adapter", json=identity).raise_for_status()
    return sorted(choice["logprobs"]["top_logprobs"][0].values(), reverse=True)
