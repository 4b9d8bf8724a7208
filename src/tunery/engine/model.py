"""Loads a base model and its tokenizer with transformers, for training or for the embedded engine."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tunery.engine.text import Tokenizer
from tunery.schemas.models import CatalogEntry, HardwareProfile
from tunery.weights import model_folder


@dataclass(frozen=True)
class LoadedModel:
    entry: CatalogEntry
    network: Any  # transformers' model
    tokenizer: Tokenizer
    end_ids: frozenset[int]  # the tokens that end the assistant's turn
    planned: HardwareProfile | None = None  # sizes that `tunery.memory` has fitted to this GPU or machine

    @property
    def hardware(self) -> HardwareProfile:
        """The batch and cache sizes to use: the planned sizes if there are any, or else the catalog entry's."""
        return self.planned or self.entry.hardware


def load_model(entry: CatalogEntry, planned: HardwareProfile | None = None) -> LoadedModel:
    # cuDNN's attention, which torch prefers on recent cards, takes a good part of a second to plan each new shape.
    # Nearly every pass and every decoded token has a new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    folder = model_folder(entry)
    network: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=getattr(torch, entry.hardware.dtype),
        attn_implementation="sdpa",
        use_safetensors=True,
        trust_remote_code=False,
    )
    network.to(entry.hardware.device).eval()
    tokenizer = Tokenizer(folder, entry.chat_template)
    # A model may end its turn on any of several ids, and its files need not agree on them.
    eos_ids = network.generation_config.eos_token_id
    end_ids = {tokenizer.hf_tokenizer.eos_token_id, *(eos_ids if isinstance(eos_ids, list) else [eos_ids])}
    return LoadedModel(entry, network, tokenizer, frozenset(end_ids - {None}), planned)
