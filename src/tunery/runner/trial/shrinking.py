"""Makes a small random copy of a model from its configuration alone.

The copy keeps what decides which code runs: each kind of layer, the head sizes, the position encoding and the
vocabulary. Sizes are recognised by their names, so this needs no list of architectures. A name can mislead, so a copy
is used only once plain transformers has run it.
"""

import copy
import re
from contextlib import suppress
from typing import Any

import torch

from tunery.families.family import layer_kind

MAX_WEIGHTS = 200_000_000  # most of them are embeddings, since the vocabulary is kept
HIDDEN = 64
HEADS = 2
WINDOW = 16  # short, so that the trial's prompts outgrow it
MAX_LOGIT = 5.0
DEPTHS = (2, 4, 6, 8, 12, 16, 24)

_HIDDEN_NAMES = ("hidden_size", "n_embd", "d_model", "embed_dim", "word_embed_proj_dim", "out_hidden_size")
_HEADS_NAMES = ("num_attention_heads", "n_head", "n_heads", "num_heads")
_DEPTH_NAMES = ("num_hidden_layers", "depth", "num_layers")
_KEY_HEADS = re.compile(r"(key_value|kv|key)_heads$")
_WINDOW = re.compile(r"^(sliding_window|sliding_window_size|attention_chunk_size|attention_window_size)$")
# The most that the copy has of each size. The first pattern that is found in a size's name applies.
_LIMITS = {
    r"hidden_size_per_layer_input": 8,
    r"intermediate|ffn_(dim|hidden)|ff_dim|^n_inner$|lora_rank$|^lru_width$": 64,
    r"heads$|^n_head$|heads_per_layer$": HEADS,
    r"experts_per_tok|top_k_experts|^moe_(top_?)?k$": 2,
    r"experts$|expert_num$": 4,
    r"^(topk_group|n_groups?|num_expert_group|mamba_n_groups)$": 1,
    r"ngram_vocab_size": 1024,
}

Config = dict[str, Any]


class CannotShrinkError(Exception):
    """No small copy of the model could be made. That says nothing about the model itself."""


def shrunken_network(config: Any, auto_class: Any, context_length: int) -> Any:
    """Return a small network with random weights, given transformers' configuration of the real model."""
    problem = ""
    # Many architectures let the hidden size differ from the heads' total width. The others need the second try.
    for free_hidden in (True, False):
        try:
            narrow = _narrowed(config.to_dict(), free_hidden, context_length)
            small = _shallowest(narrow, type(config), auto_class)
            weights = _build(small, type(config), auto_class, "meta").num_parameters()
            if weights > MAX_WEIGHTS:
                raise CannotShrinkError(f"the smallest has {weights:,} weights, and the limit is {MAX_WEIGHTS:,}")
            torch.manual_seed(0)
            network = _build(small, type(config), auto_class, "cpu")
            _soften_attention(network)
            _soften_output(network)
        except Exception as error:
            problem = str(error)
        else:
            return network
    raise CannotShrinkError(problem)


@torch.no_grad()
def plain_logits(network: Any) -> torch.Tensor:
    """Run a forward pass with none of Tunery's code, and raise if it fails."""
    logits: torch.Tensor = network.eval()(input_ids=torch.arange(1, 3 * WINDOW)[None], use_cache=False).logits
    if not logits.isfinite().all():
        raise FloatingPointError("its output is not finite")
    return logits


def _build(config: Config, config_class: Any, auto_class: Any, device: str) -> Any:
    with torch.device(device):
        return auto_class.from_config(config_class.from_dict(copy.deepcopy(config)), dtype=torch.float32)


@torch.no_grad()
def _soften_attention(network: Any) -> None:
    """Scale down the queries of an architecture that leaves that to a learned norm, as Gemma 4 does.

    With random weights its attention would be so sharp that rounding alone changes the answers.
    """
    for module in network.modules():
        gain = getattr(getattr(module, "q_norm", None), "weight", None)
        if gain is not None and getattr(module, "scaling", None) == 1:
            gain /= len(gain) ** 0.5


@torch.no_grad()
def _soften_output(network: Any) -> None:
    """Run the copy once, and scale its logits down. A copy that is sure of each token would learn nothing."""
    network.get_output_embeddings().weight /= max(1.0, plain_logits(network).max().item() / MAX_LOGIT)


def _narrowed(config: Config, free_hidden: bool, context_length: int) -> Config:
    """Return the configuration with small widths and few experts. Its vision and audio towers also get one layer."""
    heads = next((config[name] for name in _HEADS_NAMES if config.get(name)), None)
    narrow: Config = {}
    for name, value in config.items():
        if name == "per_layer_config" and value:
            narrow[name] = {layer: _limited(changes, heads) for layer, changes in value.items()}
        elif name.endswith("_config") and isinstance(value, dict):
            narrow[name] = _narrowed(value, free_hidden, context_length)
            if name != "text_config":
                narrow[name] |= {depth: 1 for depth in _DEPTH_NAMES if depth in value}
                narrow[name] = _cut_lists(narrow[name], value.get("num_hidden_layers"), 1)
        elif _WINDOW.match(name) and value and value < context_length:  # a longer window never takes effect
            narrow[name] = min(value, WINDOW)
    narrow = _limited(config, heads) | narrow
    for name in _HIDDEN_NAMES:
        if width := config.get(name):
            has_own_head_size = not heads or (free_hidden and config.get("head_dim"))
            narrow[name] = min(width, HIDDEN if has_own_head_size else width // heads * HEADS)
    if "initializer_range" in config:  # the usual 0.02 suits wide layers, and would make narrow ones do almost nothing
        narrow["initializer_range"] = (narrow.get("hidden_size") or HIDDEN) ** -0.5
    if "mamba_d_head" in config:  # a state-space layer's heads must fill its width exactly
        narrow["mamba_d_head"] = narrow["hidden_size"] * config["mamba_expand"] // HEADS
    return narrow


def _limited(config: Config, heads: int | None) -> Config:
    """Return the configuration with each size held to its limit. Grouped-query attention stays grouped."""

    def limited(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [limited(name, item) for item in value]
        if type(value) is not int:
            return value
        if _KEY_HEADS.search(name) and heads and value < heads:
            return 1
        return min(value, next((limit for pattern, limit in _LIMITS.items() if re.search(pattern, name)), value))

    return {name: limited(name, value) for name, value in config.items()}


def _shallowest(config: Config, config_class: Any, auto_class: Any) -> Config:
    """Return the configuration with the fewest layers that still include every kind, which may be all of them.

    Layers differ in their entries of lists such as `layer_types`, or in the modules that they are built from.
    """
    full = _build(config, config_class, auto_class, "meta")
    modules = _kinds_of_module(full)
    text_config = full.config.get_text_config()
    depth_name = text_config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    full_depth = text_config.num_hidden_layers
    full_text = config.get("text_config") or config
    layer_settings = list(map(str, zip(*_layer_lists(full_text, full_depth).values(), strict=True)))
    for depth in DEPTHS:
        if depth >= full_depth or set(layer_settings[:depth]) != set(layer_settings):
            continue
        text = _cut_lists(full_text, full_depth, depth) | {depth_name: depth}
        if text.get("num_kv_shared_layers"):  # these are counted from the last layer
            text["num_kv_shared_layers"] = depth // 2
        shallow = config | {"text_config": text} if config.get("text_config") else text
        with suppress(Exception):  # the architecture needs more layers
            if _kinds_of_module(_build(shallow, config_class, auto_class, "meta")) >= modules:
                return shallow
    return config


def _cut_lists(config: Config, full_depth: int | None, depth: int) -> Config:
    """Cut the settings that have an entry for each layer down to the first `depth` layers."""
    cut = {name: value[:depth] for name, value in _layer_lists(config, full_depth).items()}
    if changes := config.get("per_layer_config"):
        cut["per_layer_config"] = {layer: each for layer, each in changes.items() if int(layer) < depth}
    return config | cut


def _layer_lists(config: Config, depth: int | None) -> Config:
    return {name: value for name, value in config.items() if isinstance(value, list) and len(value) == depth}


def _kinds_of_module(network: Any) -> set[object]:
    """Return each module's name without its numbers, with its class and its switches, such as `is_sliding`."""
    kinds: set[object] = set()
    for name, module in network.named_modules():
        switches = frozenset(item for item in vars(module).items() if isinstance(item[1], bool | None))
        kinds.add((layer_kind(f"{name}."), type(module), switches))
    return kinds
