"""Loads a base model."""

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
    network: Any
    tokenizer: Tokenizer
    end_ids: frozenset[int]
    planned: HardwareProfile | None = None

    @property
    def hardware(self) -> HardwareProfile:
        """The sizes to work with: those planned for this card or machine, or else the profile's."""
        return self.planned or self.entry.hardware


def load_model(entry: CatalogEntry, planned: HardwareProfile | None = None) -> LoadedModel:
    # cuDNN's attention, which torch prefers on recent cards, takes a good part of a second to plan each new shape.
    # Nearly every pass and every decoded token has one.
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
    configured = network.generation_config.eos_token_id
    end_ids = {tokenizer.inner.eos_token_id, *(configured if isinstance(configured, list) else [configured])}
    return LoadedModel(entry, network, tokenizer, frozenset(end_ids - {None}), planned)
