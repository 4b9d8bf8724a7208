"""The pool reconciler, which alone starts engines: one replica while there is demand, and none after."""

import logging
import time
from dataclasses import dataclass

from sqlmodel import Session

from tunery.core import attempts, catalog
from tunery.core.attempts import Ending
from tunery.core.database import Database, upsert
from tunery.core.errors import ApiError
from tunery.core.ids import new_secret
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.schemas.attempts import EngineSpec
from tunery.schemas.models import ADAPTER_FILES
from tunery.serving.tables import AdapterRow, PoolRow

log = logging.getLogger(__name__)

WATCH_SECONDS = 1.0


@dataclass(frozen=True)
class Replica:
    engine_url: str
    agent_url: str
    api_key: str


def pool_id(base_model_id: str) -> str:
    return f"shared:{base_model_id}"


def report_demand(db: Database, base_model_id: str) -> None:
    now = time.time()
    pool = PoolRow(id=pool_id(base_model_id), base_model_id=base_model_id, demand_at=now, next_run_at=now)
    changes = {"demand_at": now, "next_run_at": now}
    with db.write() as session:
        session.exec(upsert(PoolRow).values(pool.model_dump()).on_conflict_do_update(["id"], set_=changes))


def ready_replica(db: Database, base_model_id: str) -> Replica | None:
    with db.read() as session:
        attempt = attempts.current(session, pool_id(base_model_id))
    if not (attempt and attempt.host and attempt.engine_port and attempt.engine_key):
        return None
    host = f"http://{attempt.host}"
    return Replica(f"{host}:{attempt.engine_port}", f"{host}:{attempt.agent_port}", attempt.engine_key)


def is_failing(db: Database, base_model_id: str) -> bool:
    with db.read() as session:
        pool = session.get(PoolRow, pool_id(base_model_id))
    return bool(pool and pool.failures)


def restart_delay(failures: int) -> float:
    """The first failure is answered at once; an engine that keeps failing is not restarted in a tight loop."""
    return 0.0 if failures <= 1 else min(60.0, 2.0 ** min(failures - 1, 6))


def step(platform: Platform, lease: Lease[PoolRow]) -> float | None:
    pool, now = lease.row, time.time()
    wanted = now - pool.demand_at < platform.settings.pool_idle_seconds
    with platform.db.read() as session:
        attempt = attempts.current(session, pool.id)
        hardware = catalog.get(session, pool.base_model_id).hardware
    if attempt is None:
        if not wanted:
            return None
        if (wait := (pool.failed_at or 0) + restart_delay(pool.failures) - now) > 0:
            return wait
        with lease.write() as (session, _):
            attempts.begin(session, "engine", pool.id, None).engine_key = new_secret()
        return 0
    if ending := attempts.supervise(platform, lease, attempt, hardware) if wanted else Ending("stopped"):
        platform.compute.stop(attempt.id)
        with lease.write() as (session, pool):
            attempts.end(session, attempt.id, ending)
            if ending.reason == "crashed":
                log.warning("The engine for %s failed: %s", pool.base_model_id, ending.detail)
                pool.failures, pool.failed_at = pool.failures + 1, now
        return 0
    if attempt.engine_port and pool.failures:
        with lease.write() as (_, pool):
            pool.failures = 0
    return WATCH_SECONDS


def engine_spec(platform: Platform, session: Session, attempt: AttemptRow) -> EngineSpec:
    return EngineSpec(
        base_model=catalog.get(session, session.get_one(PoolRow, attempt.owner_id).base_model_id),
        engine=platform.settings.engine,
        vllm_command=platform.settings.vllm_command,
        api_key=attempt.engine_key or "",
        max_adapters=platform.settings.max_loaded_adapters,
    )


def input_key(session: Session, attempt: AttemptRow, name: str) -> str:
    """A replica may fetch the adapters of its own base model, and nothing else."""
    adapter_id, _, file = name.partition("/")
    adapter = session.get(AdapterRow, adapter_id)
    ours = adapter and not adapter.deleted_at and pool_id(adapter.base_model_id) == attempt.owner_id
    if not (adapter and ours and file in ADAPTER_FILES):
        raise ApiError(404, "This attempt has no such input.")
    return adapter.blob_prefix + file
