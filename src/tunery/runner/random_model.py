"""Writes a model with random weights and a tokenizer over bytes, for checks that must download nothing."""

from pathlib import Path

import tokenizers
import torch
import transformers

from tunery.memory.dimensions import Dimensions
from tunery.schemas.models import HardwareProfile

TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
END, SECOND_END, START = 256, 257, 258


def write_tokenizer(folder: Path) -> None:
    """Write a tokenizer in which each byte is a token, followed by `END`, `SECOND_END` and `START`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: at for at, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|end|>", "<|end2|>", "<|start|>"])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def write_random_model(folder: Path, model: Dimensions, hardware: HardwareProfile) -> None:
    """Write a model of this shape. Its weights are drawn on the hardware's device, since a GPU is far quicker."""
    write_tokenizer(folder)
    config = transformers.AutoConfig.for_model(
        model.model_type,
        vocab_size=model.vocabulary,
        hidden_size=model.hidden,
        intermediate_size=model.inner,
        num_hidden_layers=model.layers,
        num_attention_heads=model.heads,
        num_key_value_heads=model.key_heads,
        head_dim=model.head_size,
        tie_word_embeddings=model.tied,
        max_position_embeddings=32_768,
        initializer_range=model.hidden**-0.5,
        bos_token_id=START,
        pad_token_id=END,
        eos_token_id=END,
    )
    torch.manual_seed(0)
    with torch.device(hardware.device):
        network = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, hardware.dtype))
    network.save_pretrained(folder, max_shard_size="2GB")
