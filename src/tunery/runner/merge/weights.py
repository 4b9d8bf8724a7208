"""Computes merged weights a layer at a time, so that a merge needs little more memory than the base model."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import save_file

from tunery.families.architecture import Architecture
from tunery.runner.merge.stored import BaseTensor, base_tensors
from tunery.weights import WEIGHTS_INDEX

SHARD_BYTES = 2 * 10**9
ROWS_AT_ONCE = 8192

# For each layer's name: the matrix down to the rank, and the scaled matrix back up.
Matrices = Mapping[str, tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class Merger:
    """Adds the adapter to a weight in float32, and rounds the sum once, to the `stored` type."""

    matrices: Matrices
    stored: torch.dtype

    def weight(self, name: str, base: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return the merged value of the parameter with this name, converted to `dtype`."""
        if name.endswith(".weight") and (pair := self.matrices.get(name.removesuffix(".weight"))):
            down, up = pair
            return base.to(down, copy=True).addmm_(up, down).to(self.stored).to(dtype)
        if self.stored in (base.dtype, dtype, torch.float32) or base.dim() < 2:
            return base.to(self.stored).to(dtype)
        merged = base.new_empty(base.shape, dtype=dtype)  # an output head is too large to hold in a third type
        sources = base.flatten(0, -2).split(ROWS_AT_ONCE)
        for source, target in zip(sources, merged.view(-1, base.shape[-1]).split(ROWS_AT_ONCE), strict=True):
            target.copy_(source.to(self.stored))
        return merged


@contextmanager
def computing_with(network: Any, merger: Merger, dtype: torch.dtype) -> Iterator[None]:
    """Make the network compute in `dtype` with merged weights, which each module holds only while it runs."""
    vocabulary = network.get_input_embeddings().num_embeddings

    def add_hooks(prefix: str, module: Any, hooks: ExitStack) -> None:
        parameters = dict(module.named_parameters(prefix, recurse=False))
        for name, child in module.named_children():
            if isinstance(child, torch.nn.Conv1d):  # a recurrent layer reads these weights without calling their module
                parameters |= child.named_parameters(f"{prefix}.{name}")
        bases = {name: parameter.data for name, parameter in parameters.items()}

        def use_merged(*_: object) -> None:
            for name, parameter in parameters.items():
                parameter.data = merger.weight(name, bases[name], dtype)

        def use_rows(_: object, inputs: tuple[torch.Tensor]) -> torch.Tensor:
            """Convert only the rows that are looked up, since Gemma 4's embeddings are far larger than any layer."""
            token_ids, rows = inputs[0].unique(return_inverse=True)
            for name, parameter in parameters.items():
                parameter.data = merger.weight(name, bases[name][token_ids], dtype)
            return cast(torch.Tensor, rows)

        def restore_base(*_: object) -> None:
            for name, parameter in parameters.items():
                parameter.data = bases[name]

        embeds_tokens = isinstance(module, torch.nn.Embedding) and module.num_embeddings == vocabulary
        if embeds_tokens:
            module.padding_idx = None  # it matters only to gradients, and may lie beyond the rows that are looked up
        if parameters and not isinstance(module, torch.nn.Conv1d):
            hooks.enter_context(module.register_forward_pre_hook(use_rows if embeds_tokens else use_merged))
            hooks.enter_context(module.register_forward_hook(restore_base, always_call=True))

    with ExitStack() as hooks:
        for prefix, module in network.named_modules():
            add_hooks(prefix, module, hooks)
        yield


@contextmanager
def unmerged(network: Any, matrices: Matrices) -> Iterator[None]:
    """Apply the adapter as a shared serving pool does: its output is added to that of the unchanged base weights."""

    def hook(down: torch.Tensor, up: torch.Tensor) -> Callable[..., torch.Tensor]:
        return lambda _, inputs, outputs: outputs + inputs[0] @ down.T.to(outputs) @ up.T.to(outputs)

    with ExitStack() as hooks:
        for name, pair in matrices.items():
            hooks.enter_context(network.get_submodule(name).register_forward_hook(hook(*pair)))
        yield


def write_merged(
    source: Path,
    folder: Path,
    merger: Merger,
    base_dtype: torch.dtype,
    on_progress: Callable[[], None],
    keep_mxfp4: bool = False,
) -> None:
    """Write the merged weights under the names that the base model's files give them, one shard in memory at a time."""
    architecture = Architecture.read(source)
    base = base_tensors(source, keep_mxfp4)
    shards = _shards(base, merger.stored.itemsize)
    weight_map = {}
    total_bytes = 0
    for number, shard in enumerate(shards, 1):
        file = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {}
        for name in shard:
            tensor = base[name].read()
            if tensor.is_floating_point():  # round it first to the type in which it is trained and served
                tensor = merger.weight(architecture.in_transformers(name) or name, tensor.to(base_dtype), merger.stored)
            tensors[name] = tensor.cpu().contiguous()
            weight_map[name] = file
            total_bytes += tensor.nbytes
            on_progress()
        save_file(tensors, folder / file, {"format": "pt"})
    if len(shards) > 1:
        (folder / WEIGHTS_INDEX).write_text(
            json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map})
        )


def _shards(tensors: Mapping[str, BaseTensor], item_bytes: int) -> list[list[str]]:
    """Divide the names of the tensors into shards."""
    shards: list[list[str]] = [[]]
    filled = 0
    for name, tensor in tensors.items():
        size = tensor.elements * item_bytes
        if filled and filled + size > SHARD_BYTES:
            shards.append([])
            filled = 0
        shards[-1].append(name)
        filled += size
    return shards
