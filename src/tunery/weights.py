"""Finds a base model's files."""

from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open

from tunery.schemas.models import CatalogEntry


def model_folder(entry: CatalogEntry) -> Path:
    """The folder that holds the model, downloaded into the shared cache if need be, without any code."""
    if Path(entry.source).is_absolute():
        return Path(entry.source)
    patterns = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
    return Path(
        snapshot_download(entry.source, revision=entry.revision, allow_patterns=patterns, ignore_patterns=["*/*"])
    )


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
