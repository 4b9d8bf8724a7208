"""Routes for deployments. A deployment serves one model from dedicated replicas, with its adapter merged in."""

from fastapi.responses import StreamingResponse

from tunery.api.routing import ChangesModelRoutes, IdempotencyKey, ShortPaging, TheCaller, ThePlatform, new_router
from tunery.schemas.base import Deleted, Page
from tunery.schemas.deployments import Deployment, DeploymentRequest, ReplicaRange
from tunery.serving.deployments import service as deployments

router = new_router("/v1/deployments", "deployments")


@router.post("")
def create_deployment(
    platform: ThePlatform, caller: TheCaller, body: DeploymentRequest, idempotency_key: IdempotencyKey = None
) -> Deployment:
    """Merge a model's adapter into its base model, and serve the result from dedicated replicas, billed by time."""
    return deployments.create_deployment(platform, caller, body, idempotency_key)


@router.get("")
def list_deployments(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Deployment]:
    return deployments.list_deployments(platform, caller.tenant_id, paging)


@router.get("/{deployment_id}")
def get_deployment(platform: ThePlatform, caller: TheCaller, deployment_id: str) -> Deployment:
    return deployments.get_deployment(platform, caller.tenant_id, deployment_id)


@router.patch("/{deployment_id}")
def scale_deployment(platform: ThePlatform, caller: TheCaller, deployment_id: str, body: ReplicaRange) -> Deployment:
    """Change the deployment's minimum or maximum number of replicas."""
    return deployments.scale_deployment(platform, caller.tenant_id, deployment_id, body)


@router.delete("/{deployment_id}", dependencies=[ChangesModelRoutes])
def delete_deployment(platform: ThePlatform, caller: TheCaller, deployment_id: str) -> Deleted:
    """Delete the deployment. Its billing ends at once."""
    return deployments.delete_deployment(platform, caller.tenant_id, deployment_id)


@router.get("/{deployment_id}/content")
def get_deployment_content(platform: ThePlatform, caller: TheCaller, deployment_id: str) -> StreamingResponse:
    """Download the merged model, as a tar of a folder that transformers and vLLM can load."""
    archive = deployments.export_deployment(platform, caller.tenant_id, deployment_id)
    return StreamingResponse(archive, media_type="application/x-tar")
