"""Does what no row's reconciler will."""

import logging

from sqlmodel import col, select

from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.operations.spending_alerts import announce
from tunery.operations.storage_metering import meter_storage
from tunery.operations.tenant_deletion import purge_deleted
from tunery.serving.traffic import service as traffic

log = logging.getLogger(__name__)

SECONDS = 10.0


def tidy(platform: Platform) -> float:
    for chore in (purge_deleted, stop_orphans, meter_storage, announce, traffic.expire):
        try:
            chore(platform)
        except Exception:
            log.exception("%s failed and will be tried again", chore.__name__)
    return SECONDS


def stop_orphans(platform: Platform) -> None:
    """An attempt's row is committed before its workload is started, so listing the workloads first is safe."""
    if not (names := platform.compute.names()):
        return
    with platform.db.read() as session:
        live = set(session.exec(select(AttemptRow.id).where(col(AttemptRow.ended_at).is_(None))))
    for name in names - live:
        log.warning("Stopping %s, which no attempt owns", name)
        platform.compute.stop(name)
