"""Loads a base model and its tokenizer with transformers, for training or for the embedded engine."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tunery.engine.faults import loading_model
from tunery.engine.quantising import quantise
from tunery.engine.text import Tokenizer
from tunery.families.architecture import Architecture
from tunery.families.long_rope import fix_factors
from tunery.families.templates import template_of
from tunery.schemas.models import CatalogEntry, HardwareProfile
from tunery.weights import model_folder


@dataclass(frozen=True)
class LoadedModel:
    entry: CatalogEntry
    architecture: Architecture
    network: Any  # transformers' model, in the class that the checkpoint was saved from
    tokenizer: Tokenizer
    end_ids: frozenset[int]  # the tokens that end the assistant's turn
    planned: HardwareProfile | None = None  # sizes that `tunery.memory` has fitted to this GPU or machine

    @property
    def hardware(self) -> HardwareProfile:
        """The batch and cache sizes to use: the planned sizes if there are any, or else the catalog entry's."""
        return self.planned or self.entry.hardware

    @property
    def linear_layers(self) -> list[str]:
        """The names of the network's linear layers that an adapter may change."""
        modules = self.network.named_modules()
        names = (name for name, module in modules if isinstance(module, torch.nn.Linear))
        return [name for name in names if self.architecture.in_transformers(name)]

    def ordinary_ids(self, count: int) -> list[int]:
        """Return tokens from the middle of the vocabulary, on which to compare two ways of running the model.

        The first and last ids are usually special tokens, on which SmolLM2's rounding errors are 1,000 times as large.
        """
        first = (self.network.config.get_text_config().vocab_size - count) // 2
        return list(range(first, first + count))


@loading_model()
def load_model(entry: CatalogEntry, planned: HardwareProfile | None = None) -> LoadedModel:
    # cuDNN's attention, which torch prefers on recent cards, takes a good part of a second to plan each new shape.
    # Nearly every pass and every decoded token has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    folder = model_folder(entry)
    architecture = Architecture.read(folder)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    fix_factors(vars(config.get_text_config()), entry.context_length)
    for part in (config, config.get_text_config()):
        if quantisation := getattr(part, "quantization_config", None):
            quantisation["dequantize"] = True
    hardware = planned or entry.hardware
    # Weights that are loaded in their files' own type are only mapped into memory. Those that will be quantised are
    # therefore not widened first.
    widen_later = hardware.quantises and hardware.dtype == "float32"
    network: Any = network_class(architecture).from_pretrained(
        folder,
        config=config,
        dtype="auto" if widen_later else getattr(torch, hardware.dtype),
        use_safetensors=True,
        trust_remote_code=False,
    )
    if architecture.has_vision:
        _drop_towers(network)
    if hardware.quantises:
        quantise(network, architecture, hardware)
    if widen_later:
        network.float()
    network.to(hardware.device).eval()
    tokenizer = Tokenizer(folder, template_of(entry, folder))
    # A model may end its turn on any of several ids, and its files need not agree on them.
    eos_ids = network.generation_config.eos_token_id
    end_ids = {tokenizer.hf_tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])}
    return LoadedModel(entry, architecture, network, tokenizer, frozenset(end_ids - {None}), planned)


def network_class(architecture: Architecture) -> Any:
    """Return the auto class of transformers that loads a model in the class that its checkpoint was saved from."""
    return AutoModelForImageTextToText if architecture.has_vision else AutoModelForCausalLM


def _drop_towers(network: Any) -> None:
    """Free the vision and audio towers and their projections, which text never passes through."""
    text_model = network.get_decoder()
    for name, module in list(network.model.named_children()):
        if text_model not in module.modules():
            setattr(network.model, name, None)
