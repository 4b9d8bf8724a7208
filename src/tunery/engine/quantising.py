"""Holds a frozen model's decoder layers in 4 or 8 bits, so that an adapter can be trained on less memory (QLoRA).

Each group of consecutive weights is divided by its largest, and rounded to NF4 (QLoRA's 4-bit type) or to int8.
A module's weights are expanded only while it runs, and again for its backward pass.

bitsandbytes does not serve here: through transformers it leaves experts unquantised, and refuses a checkpoint that is
already quantised. On some CPUs, importing it also downloads and runs code.

Tensor names end in their axes: G groups, W weights in a group, B bytes in a group.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import torch
from torch.utils.checkpoint import checkpoint

from tunery.families.architecture import Architecture
from tunery.memory.footprints import QUANTISED_GROUP
from tunery.schemas.models import HardwareProfile

GROUPS_AT_ONCE = 2**16
INT8_MAX = 127
NF4_LAST_QUANTILE = 0.9677083  # as in the QLoRA paper's code


@dataclass(frozen=True)
class QuantisedWeight:
    """One tensor's weights. Each is the value of its code, times its group's scale."""

    codes_GB: torch.Tensor  # signed bytes, or unsigned ones that each hold two NF4 codes
    scales_G1: torch.Tensor
    shape: torch.Size

    @classmethod
    def of(cls, weight: torch.Tensor, hardware: HardwareProfile) -> Self:
        """Quantise a tensor onto the hardware's device, a part at a time."""
        levels = _nf4_levels().to(hardware.device)
        codes = []
        scales = []
        for part_GW in weight.detach().reshape(-1, QUANTISED_GROUP).split(GROUPS_AT_ONCE):
            part_GW = part_GW.to(hardware.device).float()
            largest_G1 = part_GW.abs().amax(1, keepdim=True)
            shares_GW = (part_GW / largest_G1).nan_to_num_()  # a group may be all zeros
            if hardware.base_bits == 4:
                nearest_GW = torch.bucketize(shares_GW, (levels[:-1] + levels[1:]) / 2, out_int32=True)
                codes.append((16 * nearest_GW[:, 0::2] + nearest_GW[:, 1::2]).byte())
                scales.append(largest_G1)
            else:
                codes.append((shares_GW * INT8_MAX).round_().char())
                scales.append(largest_G1 / INT8_MAX)
        return cls(torch.cat(codes), torch.cat(scales).to(getattr(torch, hardware.dtype)), weight.shape)

    def expanded(self) -> torch.Tensor:
        dtype = self.scales_G1.dtype
        if self.codes_GB.dtype == torch.int8:
            values = self.codes_GB.to(dtype)
        else:
            values = _nf4_pairs(dtype, self.codes_GB.device).index_select(0, self.codes_GB.flatten().int()).view(dtype)
        return values.view(-1, QUANTISED_GROUP).mul_(self.scales_G1).view(self.shape)


def _nf4_levels() -> torch.Tensor:
    """Return NF4's 16 values in order: zero, and quantiles of a normal distribution that are scaled to end at ±1."""
    below = -torch.special.ndtri(torch.linspace(NF4_LAST_QUANTILE, 0.5, 8))
    above = torch.special.ndtri(torch.linspace(0.5, NF4_LAST_QUANTILE, 9))
    levels: torch.Tensor = torch.cat([below, above[1:]]) / above[-1]
    return levels


@cache
def _nf4_pairs(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return the two values that each byte stands for. They are held as one integer, which is faster to look up."""
    levels = _nf4_levels().to(device, dtype)
    return torch.cartesian_prod(levels, levels).view(torch.int64 if dtype == torch.float32 else torch.int32).flatten()


def quantise(network: Any, architecture: Architecture, hardware: HardwareProfile) -> None:
    """Quantise the network in place, a module at a time."""
    for module, names in quantised_parameters(network, architecture):
        weights = {name: QuantisedWeight.of(module.get_parameter(name), hardware) for name in names}
        _expand_while_running(module, weights)


def quantised_parameters(network: Any, architecture: Architecture) -> Iterator[tuple[torch.nn.Module, list[str]]]:
    """Yield the layers that take LoRA and the experts, each with the names of the parameters to quantise.

    Routers, norms, biases, embeddings and the output head stay as they are.
    """
    for path, module in network.named_modules():
        is_expert = architecture.in_transformers(path) and {"experts", "shared_expert"} & set(path.split("."))
        if is_expert or (isinstance(module, torch.nn.Linear) and architecture.takes_lora(path)):
            names = [
                name
                for name, weight in module.named_parameters(recurse=False)
                if "bias" not in name and weight.numel() % QUANTISED_GROUP == 0
            ]
            if names:
                yield module, names


def _expand_while_running(module: Any, weights: dict[str, QuantisedWeight]) -> None:
    """Replace the module's parameters of these names, so that they exist only during its forward pass.

    At other times each is a placeholder of the right shape and type that takes no memory. Its value is NaN, so that any
    code which computes with it fails plainly.
    """
    placeholders = {
        name: weight.scales_G1.new_full((), torch.nan).expand(weight.shape) for name, weight in weights.items()
    }
    for name, placeholder in placeholders.items():
        delattr(module, name)
        module.register_buffer(name, placeholder, persistent=False)
    plain_forward = module.forward

    def with_weights(*inputs: Any, **options: Any) -> Any:
        module._buffers.update({name: weight.expanded() for name, weight in weights.items()})
        try:
            return plain_forward(*inputs, **options)
        finally:
            module._buffers.update(placeholders)

    def forward(*inputs: Any, **options: Any) -> Any:
        if not torch.is_grad_enabled():
            return with_weights(*inputs, **options)
        # Without a checkpoint, autograd would keep every layer's expanded weights until the backward pass.
        return checkpoint(with_weights, *inputs, use_reentrant=False, preserve_rng_state=False, **options)

    module.forward = forward
