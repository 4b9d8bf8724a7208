"""The load on each pool of replicas, which decides its size.

Each server's gateway reports its open requests about once a second, and the pool reconciler reads the sum.
"""

import time
from collections import Counter
from dataclasses import dataclass

from sqlalchemy import delete, or_
from sqlmodel import Session, col, select

from tunery.core.database import Database, upsert
from tunery.serving.pools.tables import DemandRow, PoolRow

REPORT_SECONDS = 1.0
# A gateway that has not reported for this long is taken to have died, and its requests with it.
STALE_SECONDS = 10.0


@dataclass(frozen=True)
class Demand:
    requests: int  # all open requests, including those that wait for a replica
    by_replica: Counter[str]  # the open requests on each replica, by its id


def report(db: Database, pool_id: str, base_model_id: str, gateway_id: str, demand: Demand) -> None:
    """Replace this gateway's report on the pool, and wake its reconciler. The first report creates a shared pool."""
    now = time.time()
    pool = PoolRow(id=pool_id, base_model_id=base_model_id, demand_at=now, next_run_at=now)
    changes = {"demand_at": now, "next_run_at": now} if demand.requests else {"next_run_at": now}
    outdated = or_(col(DemandRow.gateway_id) == gateway_id, col(DemandRow.reported_at) < now - STALE_SECONDS)
    insert = upsert(db.engine.dialect.name, PoolRow).values(pool.model_dump())
    with db.write(exclusive=False) as session:
        session.exec(insert.on_conflict_do_update(index_elements=["id"], set_=changes))
        session.exec(delete(DemandRow).where(col(DemandRow.pool_id) == pool_id, outdated))
        if demand.requests:
            session.add(DemandRow(pool_id=pool_id, gateway_id=gateway_id, reported_at=now, **vars(demand)))


def total(session: Session, pool_id: str) -> Demand:
    """Return the sum of the recent reports on the pool."""
    fresh = select(DemandRow).where(DemandRow.pool_id == pool_id, DemandRow.reported_at > time.time() - STALE_SECONDS)
    rows = session.exec(fresh).all()
    return Demand(sum(row.requests for row in rows), sum((Counter(row.by_replica) for row in rows), Counter()))
