"""Finds a base model's files."""

import json
import re
from dataclasses import replace
from pathlib import Path

import huggingface_hub  # its functions load on first use, which keeps starts quick
from safetensors import safe_open

from tunery.memory.dimensions import Dimensions
from tunery.schemas.estimates import ModelSize
from tunery.schemas.models import MODEL_FILE, MODEL_SUFFIXES, CatalogEntry

WEIGHTS_INDEX = "model.safetensors.index.json"
# Mistral's repositories hold the weights a second time under this name, and vLLM would load both.
SECOND_COPY = "consolidated"


def is_model_file(name: str) -> bool:
    """Weights, configuration and tokenizer: never code, a pickle or a subfolder."""
    return bool(re.fullmatch(MODEL_FILE, name)) and not name.startswith(SECOND_COPY)


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers loads the weights from."""
    if not (index := folder / WEIGHTS_INDEX).exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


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
        repository, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*", f"{SECOND_COPY}*"]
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
    """Return the sizes that a job's cost follows. Of a mixture of experts, they count one expert."""
    model = Dimensions.read(folder)
    return ModelSize(
        layers=model.layers,
        body_weights=replace(model, experts=1).body_weights,
        head_weights=model.head_weights,
        attention_width=model.query_width,
        cache_width=model.key_width,
    )
