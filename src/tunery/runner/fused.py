"""The fast path's forward pass: Llama and Qwen3 with their LoRA, over tokens laid end to end.

The caller says how tokens attend to each other, which is how sampling and learning each read a prompt only once.

Tensor names end in their axes: L tokens, M the model's width, H query heads, K key heads, D head size, V vocabulary,
I inputs, O outputs, A the adapter's rank.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import rms_norm, silu
from torch.utils.checkpoint import checkpoint

from tunery.engine.model import LoadedModel

# Takes a layer's number and its queries, keys and values, and gives what each query read.
Attend = Callable[[int, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Lora = tuple[torch.Tensor, torch.Tensor] | None
_SIDE_BY_SIDE = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def not_covered(config: Any) -> str | None:
    """What keeps a model off the fast path, if anything does."""
    if config.model_type not in ("llama", "qwen3"):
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
        network.fused = (
            None if not_covered(network.config) else Fused(network, model.entry.hardware.activation_checkpointing)
        )
    found: Fused | None = network.fused
    return found


class Fused:
    """The network's own layers become views of the fused weights, so it still works and nothing is held twice."""

    def __init__(self, network: Any, checkpointing: bool) -> None:
        self._body = network.model
        self._config = network.config
        self._checkpointing = checkpointing
        self._weights = [[_fuse(_modules(layer, names)) for names in _SIDE_BY_SIDE] for layer in self._body.layers]
        self.head_VM: torch.Tensor = network.lm_head.weight.detach()
        self.layers, self.key_heads, self.head_size = (
            len(self._weights),
            self._config.num_key_value_heads,
            self._config.head_dim,
        )
        self.repeats: int = self._config.num_attention_heads // self.key_heads

    def tensor(self, values: Sequence[object]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.head_VM.device)

    def adapter(self) -> list[list[Lora]]:
        """PEFT's active adapter as it is now, laid out like the weights. Gradients flow back to it."""
        dtype = self.head_VM.dtype
        return [[_lora(_modules(layer, names), dtype) for names in _SIDE_BY_SIDE] for layer in self._body.layers]

    def hidden(
        self,
        adapter: list[list[Lora]],
        ids_L: torch.Tensor,
        positions_L: torch.Tensor,
        attend: Attend,
        wanted: torch.Tensor,
    ) -> torch.Tensor:
        """What the output head is given, for the tokens whose places are `wanted`."""
        state_LM = self._body.embed_tokens.weight.detach()[ids_L]
        cos_L1D, sin_L1D = (each[0, :, None] for each in self._body.rotary_emb(state_LM, positions_L[None]))
        sin_L1D[..., : self.head_size // 2].neg_()
        for number, loras in enumerate(adapter):
            kept = wanted if number == self.layers - 1 else None
            arguments = (number, loras, state_LM, cos_L1D, sin_L1D, attend, kept)
            recomputed = self._checkpointing and torch.is_grad_enabled()
            state_LM = (
                checkpoint(self._layer, *arguments, use_reentrant=False) if recomputed else self._layer(*arguments)
            )
        return _normed(state_LM, self._body.norm)

    def _layer(
        self,
        number: int,
        loras: list[Lora],
        state_LM: torch.Tensor,
        cos_L1D: torch.Tensor,
        sin_L1D: torch.Tensor,
        attend: Attend,
        kept: torch.Tensor | None,
    ) -> torch.Tensor:
        layer, heads = self._body.layers[number], self._config.num_attention_heads
        into_heads, out_of_heads, widen, narrow = zip(self._weights[number], loras, strict=True)
        projected = _project(_normed(state_LM, layer.input_layernorm), *into_heads).unflatten(1, (-1, self.head_size))
        turned, values_LKD = projected.split([heads + self.key_heads, self.key_heads], 1)
        if self._config.model_type == "qwen3":
            queries_LHD, keys_LKD = turned.split([heads, self.key_heads], 1)
            turned = torch.cat(
                [_normed(queries_LHD, layer.self_attn.q_norm), _normed(keys_LKD, layer.self_attn.k_norm)], 1
            )
        turned = torch.addcmul(turned * cos_L1D, turned.roll(self.head_size // 2, -1), sin_L1D)
        queries_LHD, keys_LKD = turned.split([heads, self.key_heads], 1)
        # A view of the values would keep the whole projection until the way back.
        read_LHD = attend(number, queries_LHD, keys_LKD, values_LKD.contiguous())
        if kept is not None:
            state_LM, read_LHD = state_LM[kept], read_LHD[kept]
        state_LM = state_LM + _project(read_LHD.flatten(1), *out_of_heads)
        gate, up = _project(_normed(state_LM, layer.post_attention_layernorm), *widen).chunk(2, 1)
        return state_LM + _project(silu(gate) * up, *narrow)


def _modules(layer: Any, names: Sequence[str]) -> list[Any]:
    return [layer.get_submodule(name) for name in names]


def _fuse(modules: Sequence[Any]) -> torch.Tensor:
    """With inputs as its rows, a CPU multiplies a few tokens by it over twice as fast."""
    weight_IO = torch.cat([module.weight.detach().T for module in modules], 1).contiguous()
    for module, part_IO in zip(modules, weight_IO.split([module.out_features for module in modules], 1), strict=True):
        module.weight.data = part_IO.T
    return weight_IO


def _lora(modules: Sequence[Any], dtype: torch.dtype) -> Lora:
    if not hasattr(modules[0], "lora_A"):
        return None
    (name,) = modules[0].active_adapters
    down_IA = torch.cat([module.lora_A[name].weight.T for module in modules], 1) * modules[0].scaling[name]
    up_AO = torch.block_diag(*(module.lora_B[name].weight.T for module in modules))
    return down_IA.to(dtype), up_AO.to(dtype)


def _project(inputs_LI: torch.Tensor, weight_IO: torch.Tensor, lora: Lora) -> torch.Tensor:
    """The adapter is not merged in: that would round it to the base's precision, and take a second set of weights."""
    outputs_LO = inputs_LI @ weight_IO
    return outputs_LO.addmm_(inputs_LI @ lora[0], lora[1]) if lora else outputs_LO


def _normed(values: torch.Tensor, norm: Any) -> torch.Tensor:
    return rms_norm(values, values.shape[-1:], norm.weight, norm.variance_epsilon)
