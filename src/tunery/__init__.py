"""Tunery: prompts and a grader in, a served and metered adapter out."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunery.sdk.client import AsyncTunery, Tunery
    from tunery.sdk.errors import APIError, DeploymentFailedError, JobFailedError, TuneryError, UnreachableError

__all__ = [
    "APIError",
    "AsyncTunery",
    "DeploymentFailedError",
    "JobFailedError",
    "Tunery",
    "TuneryError",
    "UnreachableError",
]


def __getattr__(name: str) -> object:
    # Lazy, because every sandbox worker imports this package and needs none of the SDK.
    if name not in __all__:
        raise AttributeError(f"module 'tunery' has no attribute {name!r}")
    return getattr(import_module("tunery.sdk.errors" if name.endswith("Error") else "tunery.sdk.client"), name)
