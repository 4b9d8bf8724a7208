"""The SDK's own errors, which all derive from `TuneryError`. A wait that runs out raises Python's TimeoutError."""

import httpx
from pydantic import ValidationError

from tunery.schemas.base import ErrorDetail, ErrorReply
from tunery.schemas.deployments import Deployment
from tunery.schemas.evaluations import Evaluation
from tunery.schemas.jobs import Job


class TuneryError(Exception):
    """The base of the SDK's errors. It is also raised for a mistake that is found before a request is sent."""


class UnreachableError(TuneryError):
    """The server could not be reached, or stopped answering."""


class APIError(TuneryError):
    """The server refused a request or failed on it. `status` is the HTTP status, and `param` is the field at fault."""

    def __init__(self, status: int, detail: ErrorDetail, request_id: str | None = None) -> None:
        super().__init__(detail.message)
        self.status = status
        self.message = detail.message
        self.param = detail.param
        self.code = detail.code
        self.request_id = request_id


class JobFailedError(TuneryError):
    """A job that was waited for failed or was cancelled."""

    def __init__(self, job: Job) -> None:
        super().__init__(f"{job.id} failed: {job.error.message}" if job.error else f"{job.id} was {job.status}.")
        self.job = job


class DeploymentFailedError(TuneryError):
    """A deployment that was waited for failed."""

    def __init__(self, deployment: Deployment) -> None:
        super().__init__(f"{deployment.id} failed: {deployment.error.message if deployment.error else ''}")
        self.deployment = deployment


class EvaluationFailedError(TuneryError):
    """An evaluation that was waited for failed, or was stopped."""

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__(f"{evaluation.id} {evaluation.status}: {evaluation.error.message if evaluation.error else ''}")
        self.evaluation = evaluation


def api_error(response: httpx.Response) -> APIError:
    """Return the APIError that describes an unsuccessful response."""
    try:
        detail = ErrorReply.model_validate_json(response.content).error
    except ValidationError:  # The reply came from a proxy, or from a server that is not Tunery.
        message = f"{response.url} answered {response.status_code}: {response.text[:200]}"
        detail = ErrorDetail(message=message, type="server_error")
    return APIError(response.status_code, detail, response.headers.get("x-request-id"))
