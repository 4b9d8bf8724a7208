"""Tunery: prompts and a grader in, a served and metered adapter out."""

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
    # Lazy, because every sandbox worker imports this package and needs none of the SDK.
    if name not in __all__:
        raise AttributeError(f"module 'tunery' has no attribute {name!r}")
    others = {
        "Environment": "environments",
        "Episode": "trainers",
        "RewardFunctions": "grader_source",
        "Task": "job_bodies",
    }
    module = "errors" if name.endswith("Error") else others.get(name, "client")
    return getattr(import_module(f"tunery.sdk.{module}"), name)
