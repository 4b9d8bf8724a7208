"""Tunery, a platform for reinforcement fine-tuning.

You give it prompts and a grader. It trains a LoRA adapter, serves it and meters its use. This module exports the Python
SDK: start with `Tunery`, the client.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunery.sdk.client import AsyncTunery, Tunery
    from tunery.sdk.environments import Environment
    from tunery.sdk.errors import (
        APIError,
        DeploymentFailedError,
        EvaluationFailedError,
        JobFailedError,
        TuneryError,
        UnreachableError,
    )
    from tunery.sdk.grader_source import RewardFunctions
    from tunery.sdk.job_bodies import Task
    from tunery.sdk.trainers import Episode

__all__ = [
    "APIError",
    "AsyncTunery",
    "DeploymentFailedError",
    "Environment",
    "Episode",
    "EvaluationFailedError",
    "JobFailedError",
    "RewardFunctions",
    "Task",
    "Tunery",
    "TuneryError",
    "UnreachableError",
]


def __getattr__(name: str) -> object:
    # The SDK is imported on first use, because every sandbox worker imports this package and needs none of the SDK.
    if name not in __all__:
        raise AttributeError(f"module 'tunery' has no attribute {name!r}")
    modules = {
        "AsyncTunery": "client",
        "Environment": "environments",
        "Episode": "trainers",
        "RewardFunctions": "grader_source",
        "Task": "job_bodies",
        "Tunery": "client",
    }
    module = modules.get(name, "errors")
    return getattr(import_module(f"tunery.sdk.{module}"), name)
