"""What a replica may read, and where gateways find it."""

from dataclasses import dataclass

from sqlmodel import Session

from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.database import Database
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import EngineSpec, Merge
from tunery.schemas.models import ADAPTER_FILES
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.pools.tables import PoolRow, shared_pool_id


@dataclass(frozen=True)
class Replica:
    id: str
    engine_url: str
    agent_url: str
    api_key: str
    adapters: frozenset[str]  # as of its last heartbeat


def ready_replicas(db: Database, pool_id: str) -> list[Replica]:
    with db.read() as session:
        serving = [attempt for attempt in attempts.unended(session, pool_id) if attempt.serving]
    return [
        Replica(
            id=each.id,
            engine_url=f"http://{_bracketed(each.host)}:{each.engine_port}",
            agent_url=f"http://{_bracketed(each.host)}:{each.agent_port}",
            api_key=each.engine_key or "",
            adapters=frozenset(each.adapters or []),
        )
        for each in serving
    ]


def _bracketed(host: str | None) -> str | None:
    return f"[{host}]" if host and ":" in host else host


def has_failed(db: Database, pool_id: str) -> bool:
    with db.read() as session:
        pool = session.get(PoolRow, pool_id)
    return bool(pool and pool.failures)


def engine_spec(platform: Platform, session: Session, attempt: AttemptRow) -> EngineSpec:
    pool, settings = session.get_one(PoolRow, attempt.owner_id), platform.settings
    entry = catalog.located(settings, catalog.get(session, pool.base_model_id))
    deployment = session.get_one(DeploymentRow, pool.deployment_id) if pool.deployment_id else None
    entry = entry.in_precision(deployment.precision if deployment else None)
    return EngineSpec(
        base_model=entry,
        engine=capacity.engine_for(settings, entry, shared=not deployment),
        memory_bytes=capacity.memory_bytes(settings, entry, "serving"),
        vllm_command=settings.vllm_command,
        api_key=attempt.engine_key or "",
        max_adapters=0 if deployment else settings.max_loaded_adapters,
        merge=Merge.model_validate(deployment.merge) if deployment and deployment.merge else None,
    )


def pinned_adapters(session: Session, attempt: AttemptRow) -> list[str]:
    pool = session.get(PoolRow, attempt.owner_id)
    return (pool.pinned or []) if pool else []


def input_key(session: Session, attempt: AttemptRow, name: str) -> str:
    """A replica may fetch its deployment's weights, or the adapters of its own base model, and nothing else."""
    folder, _, file = name.partition("/")
    if deployment_id := session.get_one(PoolRow, attempt.owner_id).deployment_id:
        deployment = session.get_one(DeploymentRow, deployment_id)
        if folder == "merged" and deployment.merge and file in deployment.merge["files"]:
            return deployment.weights_prefix + file
    elif file in ADAPTER_FILES:
        adapter = session.get(AdapterRow, folder)
        if adapter and not adapter.deleted_at and shared_pool_id(adapter.base_model_id) == attempt.owner_id:
            return adapter.blob_prefix + file
    raise ApiError(404, "This attempt has no such input.")
