"""Quantised copies of the tiny models, in the layouts that the real tools write. Real vLLM is the check of those.

Weights are rounded to the nearest value, with no calibration. Each copy comes with a plain twin, which has the rounded
weights in the original's layout, so that stock transformers can say what the copy should answer.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support import families
from tunery.schemas.models import CatalogEntry
from tunery.weights import layer_matrices

GROUP = 32
BLOCK = 128
FP8_MAX = 448
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# vLLM's kernels for FP8 in blocks need every layer to be whole blocks.
SIZES = {"num_key_value_heads": 4, "intermediate_size": 256}


def _pack(codes, order=range(8)):
    """Pack each eight 4-bit codes of the last axis into an integer."""
    words = codes.long().unflatten(-1, (-1, 8))[..., list(order)] << (4 * torch.arange(8))
    return words.sum(-1).to(torch.int32).contiguous()


def _four_bits(weight, symmetric):
    """Return codes, each group's zero and scale, and the rounded weights."""
    groups = weight.unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = (torch.maximum(-low, high) / 7.5 if symmetric else (high - low) / 15).bfloat16()
    zeros = torch.full_like(low, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    return codes.flatten(1), zeros[..., 0], scales[..., 0], ((codes - zeros) * scales).flatten(1)


def _awq(weight):
    codes, zeros, scales, rounded = _four_bits(weight, symmetric=False)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {"qweight": _pack(codes.T, order), "qzeros": _pack(zeros.T, order), "scales": scales.T}, rounded


def _gptq(weight):
    codes, zeros, scales, rounded = _four_bits(weight, symmetric=True)
    groups = (torch.arange(weight.shape[1]) // GROUP).int()
    return {"qweight": _pack(codes).T, "qzeros": _pack(zeros.T - 1), "scales": scales.T, "g_idx": groups}, rounded


def _packed(weight):
    codes, zeros, scales, rounded = _four_bits(weight, symmetric=False)
    stored = {"weight_packed": _pack(codes), "weight_zero_point": _pack(zeros.T).T, "weight_scale": scales}
    return stored | {"weight_shape": torch.tensor(weight.shape)}, rounded


def _int8_rows(weight):
    scales = (weight.abs().amax(1, keepdim=True) / 127).bfloat16()
    codes = (weight / scales).round().clamp(-127, 127)
    return {"weight": codes.to(torch.int8), "weight_scale": scales}, codes * scales


def _fp8(weight, scales):
    codes = (weight / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)
    return codes, codes.float() * scales


def _fp8_rows(weight):
    scales = (weight.abs().amax(1, keepdim=True) / FP8_MAX).bfloat16()
    codes, rounded = _fp8(weight, scales)
    return {"weight": codes, "weight_scale": scales}, rounded


def _fp8_blocks(weight):
    scales = torch.nn.functional.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0] / FP8_MAX
    spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    codes, rounded = _fp8(weight, spread[: len(weight), : weight.shape[1]])
    return {"weight": codes, "weight_scale_inv": scales}, rounded


def _fp8_whole(weight):
    # vLLM rounds again the layers that it joins, unless their scales are equal.
    scale = torch.tensor(1 / 512, dtype=torch.bfloat16)
    codes, rounded = _fp8(weight, scale)
    return {"weight": codes, "weight_scale_inv": scale, "activation_scale": torch.tensor(1 / 8).bfloat16()}, rounded


def _mxfp4(experts):
    """Return the blocks and scales of a tensor whose axes are experts, inputs and outputs, and its rounded weights."""
    groups = experts.mT.unflatten(2, (-1, 32))
    exponents = (groups.abs().amax(3, keepdim=True) / 6).log2().ceil()
    codes = ((groups / exponents.exp2())[..., None] - FP4_VALUES).abs().argmin(-1)
    blocks = (codes[..., 0::2] | (codes[..., 1::2] << 4)).byte()
    return blocks, (exponents[..., 0] + 127).byte(), (FP4_VALUES[codes] * exponents.exp2()).flatten(2).mT


def _compressed(layout, weights, activations=None):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "quantization_status": "compressed",
    }


def _eight_bits(kind):
    scheme = {"num_bits": 8, "type": kind, "symmetric": True}
    activations = scheme | {"strategy": "token", "dynamic": True}
    return _compressed(f"{kind}-quantized", scheme | {"strategy": "channel"}, activations)


@dataclass(frozen=True)
class Form:
    """One kind of quantised checkpoint."""

    row: str  # of `families.ROWS`
    settings: dict
    quantise: object = None  # takes a linear layer's weights, and returns its tensors and its rounded weights
    rescales: bool = False


FOUR_BITS = {"bits": 4, "group_size": GROUP}
GPTQ = FOUR_BITS | {"quant_method": "gptq", "sym": True, "desc_act": False}
FORMS = {
    "fp8 in blocks": Form(
        "qwen3",
        {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
        _fp8_blocks,
    ),
    "fp8 by tensor": Form(
        "mistral3",
        {
            "quant_method": "fp8",
            "activation_scheme": "static",
            "weight_block_size": None,
            "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
        },
        _fp8_whole,
    ),
    "awq": Form("qwen3", FOUR_BITS | {"quant_method": "awq", "version": "gemm", "zero_point": True}, _awq, True),
    "gptq": Form("qwen3", GPTQ, _gptq),
    "gptq experts": Form("qwen3-moe", GPTQ, _gptq),
    "mxfp4": Form(
        "gpt-oss",
        {
            "quant_method": "mxfp4",
            "modules_to_not_convert": [
                "model.layers.*.self_attn",
                "model.layers.*.mlp.router",
                "model.embed_tokens",
                "lm_head",
            ],
        },
    ),
    "compressed 4 bits": Form(
        "qwen3",
        _compressed(
            "pack-quantized",
            {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": GROUP},
        ),
        _packed,
        rescales=True,
    ),
    "compressed int8": Form("qwen3", _eight_bits("int"), _int8_rows, rescales=True),
    "compressed fp8": Form("qwen3", _eight_bits("float"), _fp8_rows),
}


@dataclass(frozen=True)
class Copies:
    original: CatalogEntry
    quantised: Path
    twin: Path
    factors: dict  # by layer, what its weights were multiplied by before they were rounded


def build(folder, name, row=None):
    """Write a model in bfloat16, its quantised copy in one of the `FORMS`, and that copy's plain twin."""
    form = FORMS[name]
    (folder / "original").mkdir()
    entry = families.build(folder / "original", row or form.row, **SIZES)
    source = Path(entry.source)
    weights = {name: tensor.bfloat16() for name, tensor in load_file(source / "model.safetensors").items()}
    _save(source, weights)
    twin = {name: tensor.float() for name, tensor in weights.items()}
    factors = _rescale(weights) if form.rescales else {}
    layers = {layer.partition(".layers.")[2] for layer in layer_matrices(source)}
    for name in list(weights):
        layer = name.removesuffix(".weight")
        if not form.quantise and name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            weights[f"{name}_blocks"], weights[f"{name}_scales"], twin[name] = _mxfp4(weights.pop(name).float())
        elif form.quantise and layer.partition(".layers.")[2] in layers and not ("vision" in name or ".gate." in name):
            factor = factors.get(layer, 1)
            stored, rounded = form.quantise(weights.pop(name).float() * factor)
            weights |= {f"{layer}.{part}": tensor.clone() for part, tensor in stored.items()}
            twin[name] = rounded / factor
    _save(shutil.copytree(source, folder / "twin"), twin)
    _save(shutil.copytree(source, folder / "quantised"), weights)
    edit_config(folder / "quantised", quantization_config=form.settings, dtype="bfloat16")
    return Copies(entry, folder / "quantised", folder / "twin", factors)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def _save(folder, tensors):
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")


def _rescale(weights):
    """Move a random factor for each channel from the norms into the layers, as AWQ does. Return each layer's factors.

    The factors are powers of two, so that the norms stay exact.
    """
    generator = torch.Generator().manual_seed(0)
    factors = {}
    for prefix in [name.removesuffix("input_layernorm.weight") for name in weights if "input_layernorm" in name]:
        inner, hidden = weights[f"{prefix}mlp.up_proj.weight"].shape
        attention, mlp, down = (
            2.0 ** torch.randint(-1, 2, (size,), generator=generator) for size in (hidden, hidden, inner)
        )
        weights[f"{prefix}input_layernorm.weight"] /= attention
        weights[f"{prefix}post_attention_layernorm.weight"] /= mlp
        factors |= {f"{prefix}self_attn.{name}_proj": attention for name in "qkv"}
        factors[f"{prefix}mlp.gate_proj"] = mlp
        factors[f"{prefix}mlp.up_proj"] = mlp / down[:, None]
        factors[f"{prefix}mlp.down_proj"] = down
    return factors
