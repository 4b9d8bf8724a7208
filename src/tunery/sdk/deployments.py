"""The operations of `client.deployments`.

A deployment is an adapter merged into its base model and served from replicas of its own. The `deployment` argument of
each operation is a deployment, its id or its model's name.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

from tunery.schemas.base import Deleted
from tunery.schemas.deployments import Deployment
from tunery.schemas.models import Precision
from tunery.sdk.errors import DeploymentFailedError, TuneryError
from tunery.sdk.helpers.downloads import download_folder
from tunery.sdk.transport.plans import POLL_SECONDS, Callback, Pause, Plan, Request, fetch, fetch_all, path_of


def create_deployment(
    model: str,
    *,
    min_replicas: int | None = None,
    max_replicas: int | None = None,
    precision: Precision | Literal["auto"] = "auto",
) -> Plan[Deployment]:
    """Merge `model` and serve it from its own replicas, by default one. Each replica is billed by the second."""
    body = {"model": model, "min_replicas": min_replicas, "max_replicas": max_replicas, "precision": precision}
    return fetch(Deployment, Request("POST", "/deployments", json=body, creates=True))


def get_deployment(deployment: Deployment | str) -> Plan[Deployment]:
    return (yield from fetch(Deployment, Request("GET", (yield from _path(deployment)))))


def list_deployments(limit: int | None = None) -> Plan[list[Deployment]]:
    """List your deployments, newest first."""
    return fetch_all(Deployment, "/deployments", limit)


def wait_for_deployment(
    deployment: Deployment | str, *, on_change: Callable[[Deployment], None] | None = None, timeout: float | None = None
) -> Plan[Deployment]:
    """Wait until the deployment is ready, and return it. `on_change` is called whenever its status changes.

    Raises DeploymentFailedError if it fails. Raises TimeoutError after `timeout` seconds, and leaves it starting.
    """
    started = time.monotonic()
    status = None
    while True:
        deployment = yield from get_deployment(deployment)
        if on_change and deployment.status != status:
            yield Callback(on_change, deployment)
        status = deployment.status
        if status == "ready":
            return deployment
        if status == "failed":
            raise DeploymentFailedError(deployment)
        if timeout is not None and time.monotonic() - started > timeout:
            raise TimeoutError(f"The deployment was not ready in {timeout:g} seconds. It is still starting.")
        yield Pause(POLL_SECONDS)


def scale_deployment(
    deployment: Deployment | str, *, min_replicas: int | None = None, max_replicas: int | None = None
) -> Plan[Deployment]:
    """Set the deployment's minimum and maximum number of replicas."""
    body = {"min_replicas": min_replicas, "max_replicas": max_replicas}
    return (yield from fetch(Deployment, Request("PATCH", (yield from _path(deployment)), json=body)))


def delete_deployment(deployment: Deployment | str) -> Plan[Deleted]:
    """Delete the deployment. Billing ends at once, answers in progress are finished, and the adapter stays."""
    return (yield from fetch(Deleted, Request("DELETE", (yield from _path(deployment)))))


def download_deployment(deployment: Deployment | str, folder: str | os.PathLike[str]) -> Plan[Path]:
    """Save the merged weights as a folder that transformers and vLLM load."""
    if Path(folder).exists() and any(Path(folder).iterdir()):
        raise TuneryError(f"{os.fspath(folder)} is not empty. Choose another folder.")
    return (yield from download_folder((yield from _path(deployment)) + "/content", folder))


def _path(deployment: Deployment | str) -> Plan[str]:
    """Return the deployment's route, looking its id up if it is given by its model's name."""
    if isinstance(deployment, str) and deployment.startswith("ft:"):
        for candidate in (yield from list_deployments()):
            if candidate.model == deployment:
                return path_of("deployments", candidate.id)
    return path_of("deployments", deployment if isinstance(deployment, str) else deployment.id)
