"""Finds a base model's files, on disk or on Hugging Face, and reads sizes from them without torch."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub  # its functions load on first use, which keeps starts quick
from safetensors import safe_open

from tunery.families.architecture import Architecture
from tunery.memory.dimensions import Dimensions
from tunery.schemas.estimates import ModelSize
from tunery.schemas.models import MODEL_FILE, MODEL_SUFFIXES, CatalogEntry, ServingWeights

WEIGHTS_INDEX = "model.safetensors.index.json"
# Mistral's repositories hold the weights a second time under this name, and vLLM would load both.
SECOND_COPY = "consolidated"


def is_model_file(name: str) -> bool:
    """Return whether a file holds weights, configuration or a tokenizer. Code, pickles and subfolders never count."""
    return bool(re.fullmatch(MODEL_FILE, name)) and not name.startswith(SECOND_COPY)


def weight_files(folder: Path) -> list[Path]:
    """Return the files that transformers loads the weights from."""
    index = folder / WEIGHTS_INDEX
    if not index.exists():
        return [folder / "model.safetensors"]
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file."""

    path: Path
    name: str
    dtype: str  # as safetensors names it, such as BF16
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    bytes: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def read(self) -> Any:
        """Return the tensor itself. Only a workload may call this, since it loads torch."""
        with safe_open(self.path, "pt") as file:
            return file.get_tensor(self.name)


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Describe a model's tensors, by their names in its files. Raise `SafetensorError` if a file is damaged."""
    tensors = {}
    for path in weight_files(folder):
        # safetensors checks the header, but does not tell where each tensor lies.
        with path.open("rb") as file, safe_open(path, "numpy") as checked:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in checked.keys():  # noqa: SIM118 - the file is not iterable
                fields = header[name]
                start, end = fields["data_offsets"]
                shape = tuple(fields["shape"])
                tensors[name] = StoredTensor(path, name, fields["dtype"], shape, file.tell() + start, end - start)
    return tensors


def model_folder(entry: CatalogEntry | ServingWeights, suffixes: tuple[str, ...] = MODEL_SUFFIXES) -> Path:
    """Return the model's folder, downloading it if needed. A commit that is already cached needs no network."""
    if Path(entry.source).is_absolute():
        return Path(entry.source)
    return hub_folder(entry.source, entry.revision, suffixes)


def config_and_tokenizer_folder(entry: CatalogEntry) -> Path:
    """Like `model_folder`, but download only the configuration and the tokenizer."""
    return model_folder(entry, ("json", "jinja"))


def hub_folder(repository: str, revision: str | None, suffixes: tuple[str, ...] = MODEL_SUFFIXES) -> Path:
    """Download a repository's model files into the Hugging Face cache. Return their folder, named after the commit."""
    patterns = [f"*.{suffix}" for suffix in suffixes]
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*", f"{SECOND_COPY}*"]
        )
    except (OSError, ValueError):
        raise
    except Exception as error:  # a transfer that breaks off raises the errors of the Hub's HTTP client, or of Xet
        raise ConnectionError(f"The download of {repository} broke off: {error}") from error
    return Path(folder)


def layer_matrices(folder: Path) -> dict[str, tuple[int, int]]:
    """Return the shape of each matrix that is stored for the text model's decoder layers, by transformers' names."""
    architecture = Architecture.read(folder)
    matrices = {}
    for name, tensor in stored_tensors(folder).items():
        layer = architecture.in_transformers(name.removesuffix(".weight"))
        if layer and name.endswith(".weight") and len(tensor.shape) == 2:
            matrices[layer] = (tensor.shape[0], tensor.shape[1])
    return matrices


def linear_modules(folder: Path) -> dict[str, tuple[int, int]]:
    """Return the weight shape (outputs, inputs) of each linear layer that an adapter may change.

    Those are the `layer_matrices` that transformers loads as linear layers.
    """
    config = json.loads((folder / "config.json").read_bytes())
    architecture = Architecture.of(config)
    text = architecture.text_config(config)
    return {name: shape for name, shape in layer_matrices(folder).items() if architecture.loads_as_linear(name, text)}


def trained_modules(folder: Path) -> dict[str, tuple[int, int]]:
    """Return those of the `linear_modules` that a job trains."""
    architecture = Architecture.read(folder)
    return {name: shape for name, shape in linear_modules(folder).items() if architecture.takes_lora(name)}


def model_size(folder: Path) -> ModelSize:
    """Return the sizes that a job's cost depends on. For a mixture of experts, they count one token's experts."""
    model = Dimensions.read(folder)
    return ModelSize(
        layers=model.layers,
        body_weights=model.active_weights,
        head_weights=model.head_weights,
        attention_width=model.query_width,
        cache_width=max(1, model.totals.cached // (2 * model.layers)),
        other_experts_weights=max(0, model.body_weights - model.active_weights),
        active_experts_share=min(1, model.active_experts / model.experts),
        recurrent_state=model.totals.state,
    )
