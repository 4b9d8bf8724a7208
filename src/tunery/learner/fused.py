"""The fast path's forward pass: Llama and Qwen3 with their LoRA, over tokens laid end to end.

The caller says how tokens attend to each other, which is how sampling and learning each read a prompt only once.

Tensor names end in their axes: L tokens, M the model's width, H query heads, K key heads, D head size, V vocabulary,
I inputs, O outputs, A the adapter's rank.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from tunery.engine.linear import linear, packed
from tunery.engine.model import LoadedModel
from tunery.learner.pointwise import rms_norm, swiglu
from tunery.memory.dimensions import FAST_PATH_TYPES

# Takes a layer's number and its queries, keys and values, and gives what each query read.
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Lora = tuple[torch.Tensor, torch.Tensor] | None
Adapter = list[list[Lora]]  # by layer, then as in _SIDE_BY_SIDE
_SIDE_BY_SIDE = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def not_covered(config: Any) -> str | None:
    """What keeps a model off the fast path, if anything does."""
    if config.model_type not in FAST_PATH_TYPES:
        return f"the {config.model_type} architecture"
    rope = config.rope_parameters["rope_type"]
    obstacles = {
        "sliding-window attention": getattr(config, "sliding_window", None),
        "biases in its layers": config.attention_bias or getattr(config, "mlp_bias", False),
        f"the {config.hidden_act} activation": config.hidden_act != "silu",
        f"{rope} position encoding": rope in ("dynamic", "longrope"),  # these change with the longest sequence
    }
    return next((name for name, present in obstacles.items() if present), None)


def fused(model: LoadedModel) -> "Fused | None":
    network = model.network
    if not hasattr(network, "fused"):
        hardware = model.hardware
        covered = not not_covered(network.config)
        network.fused = Fused(network, hardware.activation_checkpointing, hardware.recompute_above) if covered else None
    found: Fused | None = network.fused
    return found


@dataclass(frozen=True, slots=True)
class _Layer:
    """Plain fields, since a decoding step is short enough for looking things up in modules to show."""

    weights_OI: list[torch.Tensor]
    before_attention_M: torch.Tensor
    before_mlp_M: torch.Tensor
    on_heads: torch.Tensor | None  # Qwen3 normalises each query and key


class Fused:
    """The network's own layers become views of the fused weights, so it still works and nothing is held twice."""

    def __init__(self, network: Any, checkpointing: bool, recompute_above: int = 0) -> None:
        config = network.config
        self._body = network.model
        self._checkpointing = checkpointing
        self._recompute_above = recompute_above
        self.head_VM: torch.Tensor = network.lm_head.weight.detach()
        self.layers: int = config.num_hidden_layers
        self.heads: int = config.num_attention_heads
        self.key_heads: int = config.num_key_value_heads
        self.head_size: int = config.head_dim
        self._epsilon: float = config.rms_norm_eps
        self._layers = list(map(self._take, self._body.layers))

    @cached_property
    def for_decoding(self) -> "Fused":
        """One that takes no gradient and is faster at a token a row. On a CPU it holds the weights a second time."""
        twin = copy.copy(self)
        twin.head_VM = packed(self.head_VM)
        twin._layers = [replace(each, weights_OI=list(map(packed, each.weights_OI))) for each in self._layers]
        return twin

    def tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.head_VM.device)

    def adapter(self) -> Adapter:
        """PEFT's active adapter as it is now, laid out like the weights. Gradients flow back to it."""
        dtype = self.head_VM.dtype
        return [[_lora(_modules(layer, names), dtype) for names in _SIDE_BY_SIDE] for layer in self._body.layers]

    def hidden(
        self,
        adapter: Adapter,
        ids_L: torch.Tensor,
        positions_L: torch.Tensor,
        attend: Attend,
        wanted: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """What the output head is given, for the tokens whose places are `wanted`."""
        state_LM = self._body.embed_tokens.weight.detach()[ids_L]
        cos_L1D, sin_L1D = (each[0, :, None] for each in self._body.rotary_emb(state_LM, positions_L[None]))
        sin_L1D[..., : self.head_size // 2].neg_()
        recomputes = self._checkpointing and len(ids_L) > self._recompute_above and torch.is_grad_enabled()
        run = partial(checkpoint, self._run, use_reentrant=False, preserve_rng_state=False) if recomputes else self._run
        for number, loras in enumerate(adapter):
            state_LM = run(
                number, loras, state_LM, cos_L1D, sin_L1D, attend, wanted if number == self.layers - 1 else None
            )
        return rms_norm(state_LM, self._body.norm.weight.detach(), self._epsilon)

    def _take(self, layer: Any) -> _Layer:
        attention, on_heads = layer.self_attn, None
        if hasattr(attention, "q_norm"):
            on_heads = torch.stack(
                [attention.q_norm.weight] * self.heads + [attention.k_norm.weight] * self.key_heads
            ).detach()
        norms = (norm.weight.detach() for norm in (layer.input_layernorm, layer.post_attention_layernorm))
        return _Layer([_fuse(_modules(layer, names)) for names in _SIDE_BY_SIDE], next(norms), next(norms), on_heads)

    def _run(
        self,
        number: int,
        loras: list[Lora],
        state_LM: torch.Tensor,
        cos_L1D: torch.Tensor,
        sin_L1D: torch.Tensor,
        attend: Attend,
        kept: torch.Tensor | None,
    ) -> torch.Tensor:
        layer, epsilon = self._layers[number], self._epsilon
        into_heads, out_of_heads, widen, narrow = zip(layer.weights_OI, loras, strict=True)
        projected = _project(rms_norm(state_LM, layer.before_attention_M, epsilon), *into_heads)
        turned, values_LKD = projected.view(len(state_LM), -1, self.head_size).split_with_sizes(
            [self.heads + self.key_heads, self.key_heads], 1
        )
        if layer.on_heads is not None:
            turned = rms_norm(turned, layer.on_heads, epsilon)
        turned = (turned * cos_L1D).addcmul_(turned.roll(self.head_size // 2, -1), sin_L1D)
        queries_LHD, keys_LKD = turned.split_with_sizes([self.heads, self.key_heads], 1)
        read_LHD = attend(number, queries_LHD, keys_LKD, values_LKD)
        if kept is not None:
            state_LM, read_LHD = state_LM[kept], read_LHD[kept]
        state_LM = _project(read_LHD.flatten(1), *out_of_heads).add_(state_LM)
        widened = _project(rms_norm(state_LM, layer.before_mlp_M, epsilon), *widen)
        return _project(swiglu(widened), *narrow).add_(state_LM)


def _modules(layer: Any, names: Sequence[str]) -> list[Any]:
    return [layer.get_submodule(name) for name in names]


def _fuse(modules: Sequence[Any]) -> torch.Tensor:
    weight_OI = torch.cat([module.weight.detach() for module in modules])
    for module, part_OI in zip(modules, weight_OI.split([module.out_features for module in modules]), strict=True):
        module.weight.data = part_OI
    return weight_OI


def _lora(modules: Sequence[Any], dtype: torch.dtype) -> Lora:
    if not hasattr(modules[0], "lora_A"):
        return None
    (name,) = modules[0].active_adapters
    down_IA = torch.cat([module.lora_A[name].weight.T for module in modules], 1) * modules[0].scaling[name]
    up_AO = torch.block_diag(*(module.lora_B[name].weight.T for module in modules))
    return down_IA.to(dtype), up_AO.to(dtype)


def _project(inputs_LI: torch.Tensor, weight_OI: torch.Tensor, lora: Lora) -> torch.Tensor:
    """The adapter is not merged in: that would round it to the base's precision, and mean packing at every step."""
    outputs_LO = linear(inputs_LI, weight_OI)
    return outputs_LO.addmm_(inputs_LI.mm(lora[0]), lora[1]) if lora else outputs_LO
