"""Two of a layer's steps with their gradients written out, which saves passes over memory and what autograd keeps."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.functional import silu


def rms_norm(values: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Over the last axis. The weight takes no gradient."""
    if values.dtype != torch.float32:  # torch's own works in float32 inside, and on CUDA is one kernel
        return torch.rms_norm(values, values.shape[-1:], None, epsilon) * weight
    if values.requires_grad:
        return _rms_norm(values, weight, epsilon)
    return (values * _scale(values, epsilon)).mul_(weight)


def swiglu(both: torch.Tensor) -> torch.Tensor:
    """`both` holds the gates, then the values."""
    if both.requires_grad:
        return _swiglu(both)
    gate, up = both.chunk(2, 1)
    return silu(gate).mul_(up)


def _scale(values: torch.Tensor, epsilon: float) -> torch.Tensor:
    length: torch.Tensor = torch.linalg.vector_norm(values, dim=-1, keepdim=True)
    return torch.full_like(length, epsilon).addcmul_(length, length, value=1 / values.shape[-1]).rsqrt_()


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: torch.Tensor, weight: torch.Tensor, epsilon: float) -> torch.Tensor:
        context.save_for_backward(values, weight, scale := _scale(values, epsilon))
        return (values * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        values, weight, scale = context.saved_tensors
        weighted = gradients[0] * weight
        along = (weighted * values).mean(-1, keepdim=True) * scale.square()
        return weighted.addcmul_(values, along, value=-1).mul_(scale), None, None


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, both: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(both)
        return swiglu(both.detach())

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        (both,) = context.saved_tensors
        (gate, up), (to_gate, to_up) = both.chunk(2, 1), (result := torch.empty_like(both)).chunk(2, 1)
        torch.ops.aten.silu_backward(torch.mul(gradients[0], up, out=to_gate), gate, grad_input=to_gate)
        torch.ops.aten.silu(gate, out=to_up).mul_(gradients[0])
        return result


_rms_norm: Callable[..., torch.Tensor] = _RmsNorm.apply
_swiglu: Callable[..., torch.Tensor] = _Swiglu.apply
