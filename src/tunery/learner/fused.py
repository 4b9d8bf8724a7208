"""The fast path's forward pass: Llama and Qwen3 with their LoRA, over tokens laid end to end with no padding.

It is "fused" because the projections that take the same input (query, key and value; gate and up) are one matrix
product. The caller supplies the attention function, which is how sampling and learning each compute a prompt only once.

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
from tunery.families.architecture import Architecture
from tunery.learner.pointwise import rms_norm, swiglu
from tunery.schemas.models import HardwareProfile

# An attention function takes a layer's index and its queries, keys and values, and returns each query's output.
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Lora = tuple[torch.Tensor, torch.Tensor] | None  # the matrix down to the rank, and the matrix back up
Adapter = list[list[Lora]]  # by layer, then in the order of _FUSED_PROJECTIONS
_FUSED_PROJECTIONS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def fast_path_obstacle(config: Any, hardware: HardwareProfile | None = None) -> str | None:
    """Return the feature that keeps a model off the fast path, in words for the tenant, or None if it has none."""
    if not Architecture.of(config.to_dict()).family.fast_path:
        return f"the {config.model_type} architecture"
    rope = config.rope_parameters["rope_type"]
    obstacles = {
        "quantised weights": hardware and hardware.quantises,
        "sliding-window attention": getattr(config, "sliding_window", None),
        "biases in its layers": config.attention_bias or getattr(config, "mlp_bias", False),
        f"the {config.hidden_act} activation": config.hidden_act != "silu",
        f"{rope} position encoding": rope in ("dynamic", "longrope"),  # these change with the longest sequence
    }
    return next((name for name, present in obstacles.items() if present), None)


def fused_network(model: LoadedModel) -> "FusedNetwork | None":
    """Return the model's fused network, or None if the fast path does not cover the model. It is built only once."""
    network = model.network
    if not hasattr(network, "fused"):
        network.fused = None if fast_path_obstacle(network.config, model.hardware) else FusedNetwork(model)
    fused: FusedNetwork | None = network.fused
    return fused


@dataclass(frozen=True, slots=True)
class _Layer:
    """One layer's weights as plain fields: a decoding step is so short that looking them up in modules slows it."""

    weights_OI: list[torch.Tensor]  # in the order of _FUSED_PROJECTIONS
    attention_norm_M: torch.Tensor
    mlp_norm_M: torch.Tensor
    query_key_norm: torch.Tensor | None  # Qwen3 normalises each query and key


class FusedNetwork:
    """A model's weights, arranged for the fused forward pass.

    The transformers network's layers become views of the fused weights, so it still works and nothing is held twice.
    """

    def __init__(self, model: LoadedModel) -> None:
        config = model.network.config
        self._body = model.network.model
        self._hardware = model.hardware
        self.head_VM: torch.Tensor = model.network.lm_head.weight.detach()
        self.layers: int = config.num_hidden_layers
        self.heads: int = config.num_attention_heads
        self.key_heads: int = config.num_key_value_heads
        self.head_size: int = config.head_dim
        self._epsilon: float = config.rms_norm_eps
        self._layers = list(map(self._fuse_layer, self._body.layers))

    @cached_property
    def for_decoding(self) -> "FusedNetwork":
        """Return a copy that is faster at one token a row, and takes no gradient. On a CPU it copies the weights."""
        network = copy.copy(self)
        network.head_VM = packed(self.head_VM)
        network._layers = [replace(layer, weights_OI=list(map(packed, layer.weights_OI))) for layer in self._layers]
        return network

    def tensor(self, values: Sequence[object]) -> torch.Tensor:
        """Return a tensor of integers on the network's device."""
        return torch.tensor(values, dtype=torch.long, device=self.head_VM.device)

    def adapter(self) -> Adapter:
        """Return PEFT's active adapter as it is now, laid out like the fused weights. Gradients flow back to it."""
        return [
            [_fuse_lora(_modules(layer, names), self.head_VM.dtype) for names in _FUSED_PROJECTIONS]
            for layer in self._body.layers
        ]

    def hidden_states(
        self,
        adapter: Adapter,
        ids_L: torch.Tensor,
        positions_L: torch.Tensor,
        attend: Attend,
        output_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Run the layers, and return the output head's input for the tokens at `output_indices`, or for all tokens."""
        state_LM = self._body.embed_tokens.weight.detach()[ids_L]
        cos_L1D, sin_L1D = (table[0, :, None] for table in self._body.rotary_emb(state_LM, positions_L[None]))
        sin_L1D[..., : self.head_size // 2].neg_()  # so that a plain roll does RoPE's "rotate half"
        hardware = self._hardware
        run = self._run_layer
        if hardware.activation_checkpointing and len(ids_L) > hardware.recompute_above and torch.is_grad_enabled():
            run = partial(checkpoint, run, use_reentrant=False, preserve_rng_state=False)
        for index, loras in enumerate(adapter):
            # Only the last layer can drop tokens, since every other layer's outputs become keys and values.
            state_LM = run(
                index, loras, state_LM, cos_L1D, sin_L1D, attend, output_indices if index == self.layers - 1 else None
            )
        return rms_norm(state_LM, self._body.norm.weight.detach(), self._epsilon)

    def _fuse_layer(self, layer: Any) -> _Layer:
        attention = layer.self_attn
        query_key_norm = None
        if hasattr(attention, "q_norm"):
            query_key_norm = torch.stack(
                [attention.q_norm.weight] * self.heads + [attention.k_norm.weight] * self.key_heads
            ).detach()
        return _Layer(
            [_fuse_weights(_modules(layer, names)) for names in _FUSED_PROJECTIONS],
            layer.input_layernorm.weight.detach(),
            layer.post_attention_layernorm.weight.detach(),
            query_key_norm,
        )

    def _run_layer(
        self,
        index: int,
        loras: list[Lora],
        state_LM: torch.Tensor,
        cos_L1D: torch.Tensor,
        sin_L1D: torch.Tensor,
        attend: Attend,
        output_indices: torch.Tensor | None,
    ) -> torch.Tensor:
        layer = self._layers[index]
        qkv_proj, o_proj, gate_up_proj, down_proj = zip(layer.weights_OI, loras, strict=True)
        qkv_LO = _project(rms_norm(state_LM, layer.attention_norm_M, self._epsilon), *qkv_proj)
        # Queries and keys stay together until both have been normalised and rotated.
        queries_keys, values_LKD = qkv_LO.view(len(state_LM), -1, self.head_size).split_with_sizes(
            [self.heads + self.key_heads, self.key_heads], 1
        )
        if layer.query_key_norm is not None:
            queries_keys = rms_norm(queries_keys, layer.query_key_norm, self._epsilon)
        queries_keys = (queries_keys * cos_L1D).addcmul_(queries_keys.roll(self.head_size // 2, -1), sin_L1D)
        queries_LHD, keys_LKD = queries_keys.split_with_sizes([self.heads, self.key_heads], 1)
        attended_LHD = attend(index, queries_LHD, keys_LKD, values_LKD)
        if output_indices is not None:
            state_LM = state_LM[output_indices]
            attended_LHD = attended_LHD[output_indices]
        state_LM = _project(attended_LHD.flatten(1), *o_proj).add_(state_LM)
        gate_up_LO = _project(rms_norm(state_LM, layer.mlp_norm_M, self._epsilon), *gate_up_proj)
        return _project(swiglu(gate_up_LO), *down_proj).add_(state_LM)


def _modules(layer: Any, names: Sequence[str]) -> list[Any]:
    return [layer.get_submodule(name) for name in names]


def _fuse_weights(modules: Sequence[Any]) -> torch.Tensor:
    """Join the modules' weights into one matrix, and make each module's weight a view of that matrix."""
    weight_OI = torch.cat([module.weight.detach() for module in modules])
    for module, part_OI in zip(modules, weight_OI.split([module.out_features for module in modules]), strict=True):
        module.weight.data = part_OI
    return weight_OI


def _fuse_lora(modules: Sequence[Any], dtype: torch.dtype) -> Lora:
    if not hasattr(modules[0], "lora_A"):
        return None
    (name,) = modules[0].active_adapters
    down_IA = torch.cat([module.lora_A[name].weight.T for module in modules], 1) * modules[0].scaling[name]
    up_AO = torch.block_diag(*(module.lora_B[name].weight.T for module in modules))
    return down_IA.to(dtype), up_AO.to(dtype)


def _project(inputs_LI: torch.Tensor, weight_OI: torch.Tensor, lora: Lora) -> torch.Tensor:
    """Apply a linear layer, and add its LoRA's output.

    Merging the LoRA into the weight would round it to the base's precision, and mean packing weights at every step.
    """
    outputs_LO = linear(inputs_LI, weight_OI)
    return outputs_LO.addmm_(inputs_LI.mm(lora[0]), lora[1]) if lora else outputs_LO
