"""A deployment's merge workload, which folds an adapter into its base model's weights and uploads the result."""

import time
from collections.abc import Callable
from functools import partial
from typing import IO

from sqlmodel import Session

from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.attempts import Ending
from tunery.core.errors import ApiError
from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.core.workloads.kinds import WorkloadKind, stored_error
from tunery.files.tables import FileRow
from tunery.schemas.attempts import MergeSpec, Result
from tunery.schemas.datasets import Dataset
from tunery.schemas.jobs import JobError
from tunery.schemas.models import ADAPTER_FILES, Precision
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.deployments.service import wake_pool
from tunery.serving.deployments.tables import DeploymentRow
from tunery.serving.pools.tables import MAX_FAILURES, PoolRow
from tunery.weights import is_model_file

# For each precision that a model is served in, the precisions that round less.
WIDER_PRECISIONS: dict[Precision, list[Precision]] = {
    "bfloat16": ["float16", "float32"],
    "float16": ["float32"],
    "float32": [],
}


def merge_kind(
    find_training_file: Callable[[Session, AdapterRow], tuple[FileRow, Dataset] | None],
) -> WorkloadKind[DeploymentRow]:
    """Define the merge workload.

    A merge is checked on the prompts that its adapter was trained on. `find_training_file` is passed in because only
    the adapter's job knows that file, and `serving` may not import `trainer_jobs`.
    """

    def spec(platform: Platform, session: Session, row: DeploymentRow, _: AttemptRow) -> MergeSpec:
        settings = platform.settings
        entry = catalog.get(session, row.base_model_id)
        adapter = session.get_one(AdapterRow, row.adapter_id)
        training_file = find_training_file(session, adapter)
        fits = partial(capacity.fits_in, settings, entry)
        automatic = [entry.hardware.dtype, *filter(fits, WIDER_PRECISIONS[entry.hardware.dtype])]
        return MergeSpec(
            base_model=catalog.with_local_source(settings, entry),
            memory_bytes=capacity.memory_bytes(settings, entry, "training"),
            float32_fits=fits("float32"),
            precisions=automatic if row.asked_precision == "auto" else [row.asked_precision],
            thinking=adapter.thinking,
            prompts=training_file[1] if training_file else None,
        )

    def input_key(session: Session, row: DeploymentRow, name: str) -> str | None:
        adapter = session.get_one(AdapterRow, row.adapter_id)
        keys = {f"adapter/{file}": adapter.blob_prefix + file for file in ADAPTER_FILES}
        if training_file := find_training_file(session, adapter):
            keys["prompts"] = training_file[0].blob_key
        return keys.get(name)

    return WorkloadKind(
        DeploymentRow,
        "tunery.runner merge",
        spec,
        input_key,
        _on_end,
        hardware=lambda session, row: catalog.get(session, row.base_model_id).hardware,
        store_output=_store_output,
        check_result=_check_result,
    )


def start_pool(session: Session, row: DeploymentRow) -> None:
    """Create the pool of replicas that will serve the deployment."""
    row.status = "starting"
    session.add(
        PoolRow(
            id=row.pool_id, base_model_id=row.base_model_id, deployment_id=row.id, demand_at=0, next_run_at=time.time()
        )
    )


def fail(session: Session, row: DeploymentRow, error: JobError) -> None:
    """Mark the deployment as failed, and have its pool stop any replicas."""
    row.size = 0
    row.status = "failed"
    row.error = stored_error(error)
    wake_pool(session, row)


def delete_weights(platform: Platform, row: DeploymentRow) -> None:
    for key in platform.blobs.keys(row.blob_prefix):
        platform.blobs.delete(key)


def _store_output(platform: Platform, attempt: AttemptRow, step: int, name: str, content: IO[bytes]) -> None:
    if step or not is_model_file(name):
        raise ApiError(409, "That is not a file of a merged model.")
    platform.blobs.put(_output_prefix(platform, attempt) + name, content)


def _check_result(platform: Platform, attempt: AttemptRow, result: Result) -> None:
    prefix = _output_prefix(platform, attempt)
    if result.merge and not {prefix + name for name in result.merge.files} <= set(platform.blobs.keys(prefix)):
        raise ApiError(400, "The result names a file that was not uploaded.")


def _on_end(platform: Platform, lease: Lease[DeploymentRow], attempt: AttemptRow, ending: Ending) -> None:
    """Start the deployment's pool if the merge succeeded. Otherwise fail the deployment, or queue it for a retry."""
    result = Result.model_validate(attempt.result or {})
    if not result.merge:
        delete_weights(platform, lease.row)
    size = sum(map(platform.blobs.size, platform.blobs.keys(_output_prefix(platform, attempt))))
    with attempts.closing(lease, attempt, ending) as (session, row, _):
        row.status = "queued"
        if not result.merge and ending.reason != "interrupted":
            row.failures += 1
        if result.error:
            fail(session, row, result.error)
        elif result.merge and not row.deleted_at:
            row.merge = result.merge.model_dump()
            row.merge_attempt_id = attempt.id
            row.merged_at = time.time()
            row.size = size
            start_pool(session, row)
        elif code := ending.failure_code(row.failures, max_retries=MAX_FAILURES - 1):
            repeated = f"{row.failures} times, the last because {ending.detail.rstrip('.')}"
            why = f"because {ending.detail}" if ending.code else repeated
            fail(session, row, JobError(code=code, message=f"The merge stopped {why}."))


def _output_prefix(platform: Platform, attempt: AttemptRow) -> str:
    with platform.db.read() as session:
        return f"{session.get_one(DeploymentRow, attempt.owner_id).blob_prefix}{attempt.id}/"
