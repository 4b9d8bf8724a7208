"""What a merge's workload may read and write."""

from typing import IO

from sqlmodel import Session

from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.core import attempts
from tunery.core.errors import ApiError
from tunery.core.leases import wake
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.files.tables import FileRow
from tunery.schemas.attempts import MergeSpec, Result
from tunery.schemas.datasets import Dataset
from tunery.schemas.models import ADAPTER_FILES, Precision
from tunery.serving.adapters.tables import AdapterRow
from tunery.serving.deployments.tables import DeploymentRow
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.weights import is_model_file

# For each precision that a model is served in: itself, then those that round less.
PRECISIONS: dict[Precision, list[Precision]] = {
    "bfloat16": ["bfloat16", "float16", "float32"],
    "float16": ["float16", "float32"],
    "float32": ["float32"],
}


def merge_spec(platform: Platform, session: Session, attempt: AttemptRow) -> MergeSpec:
    row = session.get_one(DeploymentRow, attempt.owner_id)
    entry, adapter = catalog.get(session, row.base_model_id), session.get_one(AdapterRow, row.adapter_id)
    settings = platform.settings
    own, *wider = PRECISIONS[entry.hardware.dtype]
    automatic = [own, *(each for each in wider if capacity.fits_in(settings, entry, each))]
    return MergeSpec(
        base_model=catalog.located(settings, entry),
        memory_bytes=capacity.memory_bytes(settings, entry, "training"),
        float32_fits=capacity.fits_in(settings, entry, "float32"),
        precisions=automatic if row.asked_precision == "auto" else [row.asked_precision],
        thinking=adapter.thinking,
        prompts=file[1] if (file := _training_file(session, adapter)) else None,
    )


def input_key(session: Session, attempt: AttemptRow, name: str) -> str:
    if not (key := _inputs(session, session.get_one(DeploymentRow, attempt.owner_id)).get(name)):
        raise ApiError(404, "This attempt has no such input.")
    return key


def store_output(platform: Platform, attempt: AttemptRow, step: int, name: str, content: IO[bytes]) -> None:
    if step or not is_model_file(name):
        raise ApiError(409, "That is not a file of a merged model.")
    platform.blobs.put(_output_prefix(platform, attempt) + name, content)


def check_result(platform: Platform, attempt: AttemptRow, result: Result) -> None:
    prefix = _output_prefix(platform, attempt)
    if result.merge and not {prefix + name for name in result.merge.files} <= set(platform.blobs.keys(prefix)):
        raise ApiError(400, "The result names a file that was not uploaded.")


def record_result(session: Session, attempt: AttemptRow, result: Result) -> None:
    attempts.conclude(attempt, result)
    wake(session.get_one(DeploymentRow, attempt.owner_id))


def _inputs(session: Session, row: DeploymentRow) -> dict[str, str]:
    adapter = session.get_one(AdapterRow, row.adapter_id)
    keys = {f"adapter/{name}": adapter.blob_prefix + name for name in ADAPTER_FILES}
    return keys | ({"prompts": file[0].blob_key} if (file := _training_file(session, adapter)) else {})


def _training_file(session: Session, adapter: AdapterRow) -> tuple[FileRow, Dataset] | None:
    job = session.get_one(JobRow, adapter.job_id) if adapter.job_id else None
    if not job or not job.training_file_id:  # it was imported, or is a trainer's
        return None
    file = session.get_one(FileRow, job.training_file_id)
    return (
        None if file.deleted_at else (file, file.dataset.model_copy(update={"supervised": job.method == "supervised"}))
    )


def _output_prefix(platform: Platform, attempt: AttemptRow) -> str:
    with platform.db.read() as session:
        return f"{session.get_one(DeploymentRow, attempt.owner_id).blob_prefix}{attempt.id}/"
