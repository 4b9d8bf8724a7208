"""Finds a base model's files."""

import json
import re
from pathlib import Path

import huggingface_hub  # its functions load on first use, which keeps starts quick
from safetensors import safe_open

from tunery.schemas.estimates import ModelSize
from tunery.schemas.models import MODEL_FILE, MODEL_SUFFIXES, CatalogEntry


def is_model_file(name: str) -> bool:
    """Weights, configuration and tokenizer: never code, a pickle or a subfolder."""
    return bool(re.fullmatch(MODEL_FILE, name))


def model_folder(entry: CatalogEntry) -> Path:
    """The folder that holds the model. A commit that is in the shared cache needs no network."""
    return Path(entry.source) if Path(entry.source).is_absolute() else hub_folder(entry.source, entry.revision)


def description_folder(entry: CatalogEntry) -> Path:
    """Like `model_folder`, but it fetches only the configuration and the tokenizer."""
    return (
        Path(entry.source)
        if Path(entry.source).is_absolute()
        else hub_folder(entry.source, entry.revision, ("json", "jinja"))
    )


def hub_folder(repository: str, revision: str | None, suffixes: tuple[str, ...] = MODEL_SUFFIXES) -> Path:
    """The folder is named after the commit."""
    patterns = [f"*.{suffix}" for suffix in suffixes]
    folder = huggingface_hub.snapshot_download(
        repository, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]
    )
    return Path(folder)


def linear_modules(folder: Path) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each layer that an adapter may change."""
    modules = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "numpy") as tensors:
            for name in tensors.keys():  # noqa: SIM118 - it is not iterable
                shape = tensors.get_slice(name).get_shape()
                if ".layers." in name and name.endswith(".weight") and len(shape) == 2:
                    modules[name.removesuffix(".weight")] = (shape[0], shape[1])
    return modules


def model_size(folder: Path) -> ModelSize:
    """Roughly, taking it for a dense decoder. What its configuration leaves out is as in a small one."""
    config = json.loads((folder / "config.json").read_bytes())
    config |= config.get("text_config") or {}
    hidden, heads = config.get("hidden_size") or 1024, config.get("num_attention_heads") or 16
    layers, head = config.get("num_hidden_layers") or 24, config.get("head_dim") or hidden // heads
    attention, cache = heads * head, (config.get("num_key_value_heads") or heads) * head
    inner = config.get("intermediate_size") or 4 * hidden
    return ModelSize(
        layers=layers,
        body_weights=layers * hidden * (2 * attention + 2 * cache + 3 * inner),
        head_weights=hidden * (config.get("vocab_size") or 50_000),
        attention_width=attention,
        cache_width=cache,
    )
