"""How errors are measured, and how large they may be."""

import torch

# The error allowed, as a share of the adapter's effect on the log-probabilities, or of the gradient's length.
TOLERANCE = {"float32": 0.001, "bfloat16": 0.25, "float16": 0.05}
MEMORY_TOLERANCE = 0.15


def gradient_error(found, expected):
    """Return the distance between two sets of gradients, as a share of the second's length."""
    first, second = (torch.cat([side[name].cpu().flatten() for name in found]) for side in (found, expected))
    return rms(first - second) / rms(second)


def rms(values):
    return values.float().square().mean().sqrt().item()
