"""The SDK's operations on files, models and adapters."""

import io
import json
import os
import re
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NotRequired, TypedDict
from urllib.parse import quote

from tunery.schemas.base import Deleted
from tunery.schemas.files import MAX_FILE_BYTES, File
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, Adapter, Model
from tunery.sdk.errors import APIError, TuneryError, UnreachableError
from tunery.sdk.plans import Model as Reply
from tunery.sdk.plans import Plan, Request, T, fetch, fetch_all

# The path of a dataset, or its rows.
Rows = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


class ColumnNames(TypedDict):
    """The columns that hold each row's messages."""

    user: NotRequired[str | None]
    system: NotRequired[str | None]
    assistant: NotRequired[str | None]


def path_of(*parts: str) -> str:
    """A route whose parts stay one part each, whatever they hold."""
    return "".join("/" + quote(part, safe="").replace(".", "%2E") for part in parts)


def upload_file(data: Rows, *, columns: ColumnNames | None = None) -> Plan[File]:
    """Upload a JSONL, JSON, CSV, TSV or Parquet file, or a list of rows."""
    name, content = _open_rows(data)
    with content:
        if content.seek(0, io.SEEK_END) > MAX_FILE_BYTES:
            raise TuneryError(f"{name} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB.")
        named = {f"columns[{role}]": str(column) for role, column in (columns or {}).items() if column}
        form, files = {"purpose": "fine-tune", **named}, {"file": (name, content)}
        return (yield from fetch(File, Request("POST", "/files", form=form, files=files, creates=True)))


def list_files(limit: int | None = None) -> Plan[list[File]]:
    """Newest first."""
    return fetch_all(File, "/files", limit)


def get_file(file_id: str) -> Plan[File]:
    return fetch(File, Request("GET", path_of("files", file_id)))


def file_content(file_id: str) -> Plan[bytes]:
    return (yield Request("GET", path_of("files", file_id, "content")))


def delete_file(file_id: str) -> Plan[Deleted]:
    return fetch(Deleted, Request("DELETE", path_of("files", file_id)))


class Uploads:
    """The files that one operation uploads on its way."""

    def __init__(self, columns: ColumnNames | None) -> None:
        self._columns = columns
        self._ids: list[str] = []

    def file_id(self, data: Rows | File, columns: ColumnNames | None = None) -> Plan[str]:
        columns = columns or self._columns
        if isinstance(data, File) or (isinstance(data, str) and re.fullmatch("file-[0-9a-f]{24}", data)):
            if columns:
                raise TuneryError("An uploaded file keeps the columns that it was uploaded with. Leave `columns` out.")
            return data if isinstance(data, str) else data.id
        self._ids.append((yield from upload_file(data, columns=columns)).id)
        return self._ids[-1]

    def lent(self, kind: type[Reply], path: str, body: Mapping[str, object], data: Rows | File) -> Plan[Reply]:
        """The reply to a request that needs `data` as its `file` only while it lasts."""

        def ask() -> Plan[Reply]:
            return (
                yield from fetch(kind, Request("POST", path, json={**body, "file": (yield from self.file_id(data))}))
            )

        reply = yield from self.undone_if_refused(ask())
        yield from self.undo()
        return reply

    def undone_if_refused(self, plan: Plan[T]) -> Plan[T]:
        try:
            return (yield from plan)
        except UnreachableError:
            raise
        except TuneryError:
            yield from self.undo()
            raise

    def undo(self) -> Plan[None]:
        for file_id in self._ids:
            with suppress(APIError):
                yield from delete_file(file_id)


def list_models() -> Plan[list[Model]]:
    """Base models, then your own models, checkpoints and aliases."""
    return fetch_all(Model, "/models")


def get_model(model: str) -> Plan[Model]:
    return fetch(Model, Request("GET", path_of("models", model)))


def delete_model(model: str) -> Plan[Deleted]:
    return fetch(Deleted, Request("DELETE", path_of("models", model)))


def list_adapters(limit: int | None = None) -> Plan[list[Adapter]]:
    """Newest first."""
    return fetch_all(Adapter, "/adapters", limit)


def upload_adapter(base_model: str, folder: str | os.PathLike[str], *, thinking: bool = False) -> Plan[Adapter]:
    """Import a PEFT folder. The result's `model` can be called at once, and reasons first if `thinking` is set."""
    if missing := [name for name in ADAPTER_FILES if not Path(folder, name).is_file()]:
        raise TuneryError(f"{Path(folder, missing[0])} is missing. Save the adapter with PEFT's save_pretrained.")
    with Path(folder, ADAPTER_CONFIG).open("rb") as config, Path(folder, ADAPTER_WEIGHTS).open("rb") as weights:
        files = {"adapter_config": (ADAPTER_CONFIG, config), "adapter_model": (ADAPTER_WEIGHTS, weights)}
        form = {"base_model": base_model, "thinking": str(thinking).lower()}
        request = Request("POST", "/adapters", form=form, files=dict(files), creates=True)
        return (yield from fetch(Adapter, request))


def delete_adapter(adapter_id: str) -> Plan[Deleted]:
    return fetch(Deleted, Request("DELETE", path_of("adapters", adapter_id)))


def download_adapter(adapter: str, folder: str | os.PathLike[str]) -> Plan[Path]:
    """Save an adapter, given its id or its model's name, as a folder that PEFT loads."""
    if taken := [name for name in ADAPTER_FILES if Path(folder, name).exists()]:
        raise TuneryError(f"{Path(folder, taken[0])} exists. Choose another folder, or remove it.")
    named = yield from fetch_all(Adapter, "/adapters", model=adapter)
    return (yield from download_folder(path_of("adapters", named[0].id if named else adapter, "content"), folder))


def download_folder(path: str, folder: str | os.PathLike[str]) -> Plan[Path]:
    """Unpack the tar at `path`. It is spooled in the folder itself, since a model may not fit in /tmp."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as archive:
        yield Request("GET", path, save_to=archive)
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            for member in tar:
                with Path(folder, Path(member.name).name).open("xb") as file:
                    shutil.copyfileobj(tar.extractfile(member) or io.BytesIO(), file)
    return Path(folder)


def _open_rows(data: Rows) -> tuple[str, IO[bytes]]:
    if isinstance(data, str | os.PathLike):
        try:
            return Path(data).name, Path(data).open("rb")
        except OSError as error:
            raise TuneryError(f"The file {os.fspath(data)!r:.200} cannot be read: {error.strerror}.") from None
    content = io.BytesIO()
    for number, row in enumerate(data, start=1):
        try:
            content.write(json.dumps(row, ensure_ascii=False).encode() + b"\n")
        except (TypeError, ValueError) as error:
            raise TuneryError(f"Row {number} cannot be written as JSON: {error}.") from None
    return "rows.jsonl", content
