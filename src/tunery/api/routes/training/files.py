"""OpenAI's routes for uploaded files, and routes that read a file's rows and change its columns."""

from typing import Annotated, Literal

from fastapi import Depends, Form, Query, Request, UploadFile
from fastapi.responses import StreamingResponse
from pydantic import ValidationError

from tunery.api.retries import KeyOrTry, ShowsReceipt
from tunery.api.routing import TheCaller, TheGraderRuns, ThePlatform, new_router, paging
from tunery.api.slow_routes import slow
from tunery.billing import caps
from tunery.core.blobs import chunks
from tunery.core.scope import Paging
from tunery.files import previews
from tunery.files import service as files
from tunery.schemas.base import Deleted, Name, Page, explain
from tunery.schemas.datasets import Columns, PromptTemplate, SuspectRows
from tunery.schemas.files import File, FileCheck, FileColumns, FileUpdate, FileUse, PreviewRow
from tunery.storage import file_uses
from tunery.trainer_jobs.jobs.references import jobs_using

router = new_router("/v1/files", "files")


async def _columns(
    request: Request,
    user_column: Annotated[Name | None, Form(alias="columns[user]")] = None,
    system_column: Annotated[Name | None, Form(alias="columns[system]")] = None,
    assistant_column: Annotated[Name | None, Form(alias="columns[assistant]")] = None,
    template: Annotated[PromptTemplate | None, Form(alias="columns[template]")] = None,
    ignore: Annotated[Name | None, Form(alias="columns[ignore]")] = None,
    sheet: Annotated[Name | None, Form(alias="columns[sheet]")] = None,
    suspect_rows: Annotated[SuspectRows | None, Form(alias="columns[suspect_rows]")] = None,
) -> Columns | None:
    """Return the `columns[...]` fields of an upload's form. A misspelt one is refused."""
    form = await request.form()
    given: dict[str, object] = {
        name.removeprefix("columns[").removesuffix("]"): value
        for name, value in form.items()
        if name.startswith("columns[")
    }
    given |= {
        "user": user_column,
        "system": system_column,
        "assistant": assistant_column,
        "template": template,
        "ignore": ignore and ",".join(map(str, form.getlist("columns[ignore]"))),  # repeats add up
        "sheet": sheet,
        "suspect_rows": suspect_rows,
    }
    try:
        return Columns.model_validate(given) if any(given.values()) else None
    except ValidationError as error:
        raise explain([each | {"loc": ("columns", *each["loc"])} for each in error.errors()]) from None


@router.post("")
def create_file(
    platform: ThePlatform,
    caller: TheCaller,
    request_key: KeyOrTry,
    file: UploadFile,
    purpose: Annotated[Literal["fine-tune", "evals", "batch", "user_data"], Form()],
    columns: Annotated[Columns | None, Depends(_columns)],
    expires_after: Annotated[int | None, Form(alias="expires_after[seconds]", ge=3600, le=2_592_000)] = None,
) -> File:
    """Upload a dataset. The `columns[...]` fields say how its columns become each row's messages."""
    caps.require_paid(caller.allowance)
    upload = files.Upload(file.file, (file.filename or "upload")[:255], purpose, expires_after, columns)
    return files.create_file(platform, caller.tenant_id, upload, request_key)


@router.get("")
def list_files(
    platform: ThePlatform,
    caller: TheCaller,
    paging: Annotated[Paging, paging(10_000, 10_000)],
    purpose: str | None = None,
) -> Page[File]:
    return files.list_files(platform, caller.tenant_id, paging, purpose)


@router.get("/{file_id}", dependencies=[ShowsReceipt])
def get_file(platform: ThePlatform, caller: TheCaller, file_id: str) -> File:
    return files.get_file(platform, caller.tenant_id, file_id)


@router.get("/{file_id}/content")
def get_file_content(platform: ThePlatform, caller: TheCaller, file_id: str) -> StreamingResponse:
    # The length shows a client that a download was broken off, even through a proxy that speaks HTTP/1.0.
    headers = {"Content-Length": str(files.get_file(platform, caller.tenant_id, file_id).bytes)}
    content = files.open_file(platform, caller.tenant_id, file_id)
    return StreamingResponse(chunks(content), headers=headers, media_type="application/octet-stream")


@router.get("/{file_id}/preview")
@slow("Preview a smaller file.")
def preview_file(
    runs: TheGraderRuns,
    caller: TheCaller,
    file_id: str,
    supervised: bool = False,
    line: Annotated[list[int] | None, Query(max_length=25)] = None,
) -> Page[PreviewRow]:
    """Return the file's first five rows, as a job would read them. For other rows, give `line` once for each."""
    return previews.preview_file(runs.scratch, caller.tenant_id, file_id, supervised, set(line or []))


@router.get("/{file_id}/check")
@slow("Check a smaller file.")
def check_file(
    runs: TheGraderRuns, caller: TheCaller, file_id: str, supervised: bool = False, validation: bool = False
) -> FileCheck:
    """Read every row as a job would, and refuse the first bad one. `validation` applies a validation file's limit."""
    return previews.check_file(runs.scratch, caller.tenant_id, file_id, supervised, validation)


@router.get("/{file_id}/columns")
@slow("Use a smaller file.")
def list_file_columns(runs: TheGraderRuns, caller: TheCaller, file_id: str) -> FileColumns:
    """Return the names of the file's columns and sheets, even if none of them is known to hold the prompt."""
    return previews.list_columns(runs.scratch, caller.tenant_id, file_id)


@router.get("/{file_id}/uses")
def list_file_uses(platform: ThePlatform, caller: TheCaller, file_id: str) -> Page[FileUse]:
    """Return up to 100 of the jobs, evaluations and schedules that name the file. Those that need it come first."""
    return file_uses.list_uses(platform, caller.tenant_id, file_id)


@router.post("/{file_id}")
def update_file(platform: ThePlatform, caller: TheCaller, file_id: str, update: FileUpdate) -> File:
    """Change the columns of a file that no job, evaluation or schedule has used."""
    return files.update_file(platform, caller.tenant_id, file_id, update, file_uses.is_relied_on)


@router.delete("/{file_id}")
def delete_file(platform: ThePlatform, caller: TheCaller, file_id: str) -> Deleted:
    return files.delete_file(platform, caller.tenant_id, file_id, jobs_using)
