"""Holds a frozen model's decoder layers in 4 or 8 bits, so that an adapter can be trained on less memory (QLoRA).

Each group of consecutive weights is rounded to evenly spaced values between its lowest and its highest. A module's
weights are expanded only while it runs, and again for its backward pass.

bitsandbytes does not serve here: through transformers it leaves experts unquantised, and refuses a checkpoint that is
already quantised. On some CPUs, importing it also downloads and runs code.

Tensor names end in their axes: G groups, W weights in a group, B bytes in a group.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.utils.checkpoint import checkpoint

from tunery.families.architecture import Architecture
from tunery.memory.footprints import QUANTISED_GROUP
from tunery.schemas.models import HardwareProfile

GROUPS_AT_ONCE = 2**16


@dataclass(frozen=True)
class QuantisedWeight:
    """One tensor's weights. Each is its group's `low`, plus its code times its group's `step`."""

    codes_GB: torch.Tensor  # at 4 bits, the first half of a group is in the bytes' low bits, and the second in the high
    low_G1: torch.Tensor
    step_G1: torch.Tensor
    shape: torch.Size

    @classmethod
    def of(cls, weight: torch.Tensor, hardware: HardwareProfile) -> Self:
        """Quantise a tensor onto the hardware's device, a part at a time."""
        dtype = getattr(torch, hardware.dtype)
        top_code = 2**hardware.base_bits - 1
        parts = []
        for part_GW in weight.detach().reshape(-1, QUANTISED_GROUP).split(GROUPS_AT_ONCE):
            part_GW = part_GW.to(hardware.device).float()
            low_G1 = part_GW.amin(1, keepdim=True).to(dtype)
            step_G1 = ((part_GW.amax(1, keepdim=True) - low_G1) / top_code).to(dtype)
            # A group of equal weights has a step of zero.
            codes_GB = ((part_GW - low_G1) / step_G1).nan_to_num_().round_().clamp_(0, top_code).byte()
            if hardware.base_bits == 4:
                first_GB, second_GB = codes_GB.chunk(2, dim=1)
                codes_GB = first_GB | (second_GB << 4)
            parts.append((codes_GB, low_G1, step_G1))
        codes_GB, low_G1, step_G1 = map(torch.cat, zip(*parts, strict=True))
        return cls(codes_GB, low_G1, step_G1, weight.shape)

    def expanded(self) -> torch.Tensor:
        codes_GW = self.codes_GB
        if codes_GW.shape[1] < QUANTISED_GROUP:
            codes_GW = torch.cat([codes_GW & 15, codes_GW >> 4], dim=1)
        weights_GW = codes_GW.to(self.step_G1.dtype)
        return torch.addcmul(self.low_G1, weights_GW, self.step_G1, out=weights_GW).view(self.shape)


def quantise(network: Any, architecture: Architecture, hardware: HardwareProfile) -> None:
    """Quantise the layers that take LoRA, and the experts. Routers, norms, embeddings and the output head stay."""
    for path, module in network.named_modules():
        is_expert = architecture.in_transformers(path) and {"experts", "shared_expert"} & set(path.split("."))
        if is_expert or (isinstance(module, torch.nn.Linear) and architecture.takes_lora(path)):
            weights = {
                name: QuantisedWeight.of(weight, hardware)
                for name, weight in module.named_parameters(recurse=False)
                if "bias" not in name and weight.numel() % QUANTISED_GROUP == 0
            }
            if weights:
                _expand_while_running(module, weights)


def _expand_while_running(module: Any, weights: dict[str, QuantisedWeight]) -> None:
    """Replace the module's parameters of these names, so that they exist only during its forward pass.

    At other times each is a placeholder of the right shape and type that takes no memory. Its value is NaN, so that any
    code which computes with it fails plainly.
    """
    placeholders = {
        name: weight.step_G1.new_full((), torch.nan).expand(weight.shape) for name, weight in weights.items()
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
