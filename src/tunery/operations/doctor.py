"""The quick checks of `tunery doctor`, which try each thing that a server with these settings depends on.

They are safe to run beside a running server. Each check returns a line that describes what it found, or raises.
"""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from cryptography.fernet import InvalidToken
from sqlalchemy import inspect
from sqlmodel import col, select

from tunery.billing import ledger
from tunery.billing.stripe import client, setup
from tunery.catalog import service as catalog
from tunery.core.compute.kubernetes.compute import KubernetesCompute
from tunery.core.compute.kubernetes.config import Scheduling
from tunery.core.compute.kubernetes.manifests import QUEUE
from tunery.core.compute.local_tools import find_vllm
from tunery.core.compute.types import Workload
from tunery.core.database import alembic_config
from tunery.core.disk import Disk
from tunery.core.encryption import cipher
from tunery.core.errors import StartupError
from tunery.core.ids import new_id
from tunery.core.settings import Settings
from tunery.graders.sandbox.self_test import describe_confinement
from tunery.grading.tables import EndpointRow
from tunery.operations.startup import open_blobs, open_compute, open_database
from tunery.schemas.models import HARDWARE_PROFILES
from tunery.serving.adapters.tables import AdapterRow

MIN_FREE_BYTES = 2 * 1024**3


@dataclass(frozen=True)
class Check:
    """One row of the doctor's report."""

    name: str
    passed: bool
    detail: str


def run_quick_checks(settings: Settings) -> Iterator[Check]:
    """Run every quick check. A check that fails does not stop the others."""
    settings.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    checks = {
        "Database": _check_database,
        "Billing": _check_billing,
        "Disk": _check_disk,
        "Blob store": _check_blobs,
        "Compute": _check_compute,
        **({"Several nodes": _check_queue} if _placements_with_groups(settings) else {}),
        "Engine": _check_engine,
        "Highest rank": _check_rank,
        "Sandbox": _check_sandbox,
        "Model cache": _check_model_cache,
        **({"Stripe": _check_stripe} if settings.stripe_key else {}),
    }
    for name, check in checks.items():
        try:
            yield Check(name, True, check(settings))
        except Exception as error:
            cause = getattr(error, "orig", error)  # SQLAlchemy wraps the database driver's error
            yield Check(name, False, " ".join(str(cause).split())[:500])


def _check_database(settings: Settings) -> str:
    with closing(open_database(settings)) as db, db.read() as session:
        connection = session.connection()
        dialect = db.engine.dialect.name
        current = MigrationContext.configure(connection).get_current_revision()
        head = ScriptDirectory.from_config(alembic_config(connection)).get_current_head()
        if current and head and current > head:
            raise StartupError(f"The database's schema, {current}, comes from a newer version of Tunery.")
        if current != head:
            return f"{dialect}, to be migrated at the next start"
        encrypted_keys = select(EndpointRow.sealed_key).where(col(EndpointRow.sealed_key).is_not(None))
        if encrypted_key := session.exec(encrypted_keys).first():
            try:
                cipher(settings).decrypt(encrypted_key)
            except InvalidToken:
                raise StartupError("Saved endpoints' keys were encrypted under another TUNERY_SECRET_KEY.") from None
    return f"{dialect}, schema {current}"


def _check_billing(settings: Settings) -> str:
    with closing(open_database(settings)) as db:
        if not db.disk_is_full() and not inspect(db.engine).has_table("ledger"):
            return "the ledger is made at the first start"
        if fault := ledger.find_fault(db):
            raise StartupError(f"Charges cannot be written, so inference is refused: {fault}.")
    return "charges can be written"


def _check_disk(settings: Settings) -> str:
    with closing(open_database(settings)) as db:
        room = Disk(settings, db.folder).look()
    if room.is_low:
        raise StartupError(f"Uploads and checkpoints are refused: {room}. Make room, or delete files or models.")
    return str(room)


def _check_blobs(settings: Settings) -> str:
    blobs = open_blobs(settings)
    key = f"doctor/{new_id('')}"
    blobs.put(key, io.BytesIO(key.encode()))
    try:
        with blobs.open(key) as content:
            if content.read() != key.encode() or key not in blobs.keys("doctor/"):
                raise StartupError("A test blob was written, but could not be read back and listed.")
    finally:
        blobs.delete(key)
    return "written, read, listed and deleted"


def _check_compute(settings: Settings) -> str:
    compute = open_compute(settings)
    if settings.kubernetes and isinstance(compute, KubernetesCompute):
        for name, placement in settings.kubernetes.placements.items():
            compute.check(_dry_run_workload("train", name))
            compute.check(replace(_dry_run_workload("learner", name), gpus=placement.pool_gpus()))
            compute.check(_dry_run_workload("engine", name))
        # No such workload exists. These calls only show that the server has the rights to read and to delete.
        compute.observe("train-doctor")
        compute.stop("train-doctor")
    usable = [name for name, profile in HARDWARE_PROFILES.items() if not compute.refusal(profile)]
    return f"{settings.compute}, for {' and '.join(usable)} models, with {len(compute.names())} workload(s)"


def _check_queue(settings: Settings) -> str:
    """Check what starts the pods of a training pool's replica together."""
    cluster = settings.kubernetes
    compute = open_compute(settings)
    assert cluster and isinstance(compute, KubernetesCompute)
    queue = cluster.roles.get("training", Scheduling()).labels.get(QUEUE)
    is_queued = compute.is_queued(_dry_run_workload("learner", _placements_with_groups(settings)[0]))
    advice = f"name its queue in roles.training.labels, as {QUEUE}"
    if queue and not is_queued:
        raise StartupError(
            f"Replicas would wait in the queue {queue}, but Kueue does not manage Jobs in this namespace. "
            f"Install it, or remove {QUEUE} from roles.training.labels."
        )
    if is_queued and not queue:
        raise StartupError(f"A queue holds back Jobs in this namespace. If it is Kueue, {advice}.")
    if queue:
        return f"admitted together by Kueue, from the queue {queue}"
    return (
        f"no queue starts a replica's pods together, so some may hold idle GPUs for {cluster.gather_seconds} seconds "
        f"at a time. Install Kueue, and {advice}"
    )


def _placements_with_groups(settings: Settings) -> list[str]:
    placements = settings.kubernetes.placements if settings.kubernetes and settings.compute == "kubernetes" else {}
    return [name for name, placement in placements.items() if placement.pool_gpus().nodes > 1]


def _dry_run_workload(kind: str, placement: str) -> Workload:
    return Workload(f"{kind}-doctor", [], {}, HARDWARE_PROFILES["cpu"].model_copy(update={"placement": placement}))


def _check_engine(settings: Settings) -> str:
    return find_vllm(settings) if settings.runs_vllm_here else settings.engine


def _check_rank(settings: Settings) -> str:
    too_high = select(AdapterRow.rank).filter_by(deleted_at=None).where(AdapterRow.rank > settings.max_lora_rank)
    with closing(open_database(settings)) as db, db.read() as session:
        ranks = session.exec(too_high).all() if inspect(session.connection()).has_table("adapters") else []
    if ranks:
        raise StartupError(
            f"Shared pools refuse {len(ranks):,} stored adapter(s), whose rank is above {settings.max_lora_rank}. "
            f"Set TUNERY_MAX_LORA_RANK to {max(ranks)}, or have their tenants delete them. "
            "Until then, only a deployment can serve one."
        )
    return str(settings.max_lora_rank)


def _check_sandbox(settings: Settings) -> str:
    if settings.compute == "kubernetes":
        return "graders run in workloads' pods, where the check of each placement tests it"
    with tempfile.TemporaryDirectory(dir=settings.data_dir) as folder:
        return describe_confinement(Path(folder), settings.allow_unconfined_graders)


def _check_model_cache(settings: Settings) -> str:
    folder = catalog.copies_folder(settings)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder):
        free = shutil.disk_usage(folder).free
        if free < MIN_FREE_BYTES:
            raise StartupError(f"{folder} has only {free // 2**20:,} MB free.")
    return f"writable, with {free // 2**30:,} GB free"


def _check_stripe(settings: Settings) -> str:
    with client.client_for_route(settings) as stripe:
        return f"{len(setup.meter_ids(stripe))} meters and {len(setup.price_ids(stripe))} prices"
