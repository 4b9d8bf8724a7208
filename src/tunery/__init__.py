"""Tunery: prompts and a grader in, a served and metered adapter out."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunery.sdk.client import AsyncTunery, Tunery
    from tunery.sdk.errors import (
        APIError,
        DeploymentFailedError,
        EvaluationFailedError,
        JobFailedError,
        TuneryError,
        UnreachableError,
    )
    from tunery.sdk.grader_source import RewardFunctions

__all__ = [
    "APIError",
    "AsyncTunery",
    "DeploymentFailedError",
    "EvaluationFailedError",
    "JobFailedError",
    "RewardFunctions",
    "Tunery",
    "TuneryError",
    "UnreachableError",
]


def __getattr__(name: str) -> object:
    # Lazy, because every sandbox worker imports this package and needs none of the SDK.
    if name not in __all__:
        raise AttributeError(f"module 'tunery' has no attribute {name!r}")
    module = "errors" if name.endswith("Error") else "client" if name.endswith("Tunery") else "grader_source"
    return getattr(import_module(f"tunery.sdk.{module}"), name)
