"""Finds a base model's files."""

import re
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open

from tunery.schemas.models import MODEL_FILE, MODEL_SUFFIXES, CatalogEntry


def is_model_file(name: str) -> bool:
    """Weights, configuration and tokenizer: never code, a pickle or a subfolder."""
    return bool(re.fullmatch(MODEL_FILE, name))


def model_folder(entry: CatalogEntry) -> Path:
    """The folder that holds the model. A commit that is in the shared cache needs no network."""
    return Path(entry.source) if Path(entry.source).is_absolute() else hub_folder(entry.source, entry.revision)


def hub_folder(repository: str, revision: str | None) -> Path:
    """The folder is named after the commit."""
    patterns = [f"*.{suffix}" for suffix in MODEL_SUFFIXES]
    return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))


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
