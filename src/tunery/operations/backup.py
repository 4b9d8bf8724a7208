"""Backs a running installation up into a folder, and restores one into an empty installation of either kind."""

import json
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from alembic.migration import MigrationContext
from pydantic import BaseModel, ValidationError
from sqlalchemy import MetaData, Table, func, select
from sqlalchemy.exc import SQLAlchemyError

from tunery.billing.stripe.batches import note_restore
from tunery.catalog import service as catalog
from tunery.core.blobs import BlobStore, FolderBlobStore, content_hash
from tunery.core.database import Database
from tunery.core.errors import StartupError
from tunery.core.settings import Settings
from tunery.operations.startup import locked, open_blobs, open_database
from tunery.schemas.models import ADAPTER_FILES

MANIFEST = "backup.json"
ROWS_AT_ONCE = 500


class Manifest(BaseModel):
    """Written last, so a backup that was cut short has none."""

    format: Literal[1] = 1
    revision: str
    rows: dict[str, int]
    hashes: dict[str, str]


def back_up(settings: Settings, folder: Path) -> Manifest:
    if folder.exists() and any(folder.iterdir()):
        raise StartupError(f"{folder} is not empty. Choose another folder.")
    if not (settings.database_url or (settings.data_dir / "tunery.db").exists()):
        raise StartupError(f"{settings.data_dir} holds no installation. Give its --data-dir.")
    (folder / "tables").mkdir(parents=True)
    folder.chmod(0o700)
    blobs, copy = open_blobs(settings), FolderBlobStore(folder / "blobs")
    # Blobs never change. The first pass has those deleted just after the snapshot; the second, those made just before.
    _copy_blobs(blobs, copy)
    with closing(open_database(settings)) as db:
        revision, rows = _dump(db, folder / "tables")
    _copy_blobs(blobs, copy)
    if missing := set(_needed_blobs(folder / "tables")) - set(copy.keys("tenants/")):
        raise StartupError(
            f"{min(missing)} is in the database but not in the blob store. Back up again, to a new folder."
        )
    for name, path in _other_files(settings).items():
        _copy(path, folder / name)
    hashes = {path.relative_to(folder).as_posix(): _hash(path) for path in sorted(folder.rglob("*")) if path.is_file()}
    (folder / MANIFEST).write_text(
        (manifest := Manifest(revision=revision, rows=rows, hashes=hashes)).model_dump_json()
    )
    return manifest


def restore(settings: Settings, folder: Path) -> Manifest:
    """The rows go in last and in one transaction, so a restore that fails can be run again."""
    try:
        manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    except (OSError, ValidationError):
        raise StartupError(f"{folder} is not a whole backup: its {MANIFEST} is missing or damaged.") from None
    for name, expected in manifest.hashes.items():
        if not (folder / name).is_file() or _hash(folder / name) != expected:
            raise StartupError(f"The backup is damaged: {name} is missing or has changed.")
    with locked(settings), closing(open_database(settings)) as db:
        with db.read() as session:
            if (current := MigrationContext.configure(session.connection()).get_current_revision()) and (
                current > manifest.revision or _count(db, "tenants")
            ):
                raise StartupError(
                    "The database is in use, or its schema is newer than the backup's. Restore into an empty one."
                )
        db.migrate(manifest.revision)
        _copy_blobs(FolderBlobStore(folder / "blobs"), open_blobs(settings))
        for name, path in _other_files(settings).items():
            _copy(folder / name, path)
        _load(db, folder / "tables")
        db.migrate()
        with db.write() as session:
            note_restore(session)
    return manifest


def _tables(db: Database) -> list[Table]:
    """As the database has them, which in an older backup is not as the code does. Parents come first."""
    (metadata := MetaData()).reflect(db.engine)
    return [table for table in metadata.sorted_tables if table.name != "alembic_version"]


def _count(db: Database, name: str) -> int:
    with db.engine.connect() as connection:
        return connection.scalar(select(func.count()).select_from(next(t for t in _tables(db) if t.name == name))) or 0


def _dump(db: Database, folder: Path) -> tuple[str, dict[str, int]]:
    counts, tables = {}, _tables(db)
    with db.read() as session:
        connection = session.connection()
        revision = MigrationContext.configure(connection).get_current_revision() or ""
        for table in tables:
            counts[table.name] = 0
            with (folder / f"{table.name}.jsonl").open("w", encoding="utf-8") as file:
                for row in connection.execute(select(table).execution_options(yield_per=ROWS_AT_ONCE)).mappings():
                    file.write(json.dumps(dict(row)) + "\n")
                    counts[table.name] += 1
    return revision, counts


def _load(db: Database, folder: Path) -> None:
    tables = _tables(db)
    try:
        with db.write() as session:
            for table in reversed(tables):  # a server that has started here has added the shipped models
                session.connection().execute(table.delete())
            for table in tables:
                rows = _rows(folder, table.name)
                while some := list(islice(rows, ROWS_AT_ONCE)):
                    session.connection().execute(table.insert(), some)
    except SQLAlchemyError as error:
        raise StartupError(f"The rows could not be restored: {error!s:.500}") from None


def _rows(folder: Path, table: str) -> Iterator[dict[str, Any]]:
    with (folder / f"{table}.jsonl").open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def _needed_blobs(folder: Path) -> Iterator[str]:
    yield from (
        f"tenants/{row['tenant_id']}/files/{row['id']}/content"
        for row in _rows(folder, "files")
        if not row["deleted_at"]
    )
    yield from (
        row["blob_prefix"] + name
        for row in _rows(folder, "adapters")
        if not row["deleted_at"]
        for name in ADAPTER_FILES
    )


def _copy_blobs(source: BlobStore, target: BlobStore) -> None:
    for key in sorted(set(source.keys("tenants/")) - set(target.keys("tenants/"))):
        with suppress(FileNotFoundError), source.open(key) as content:
            target.put(key, content)


def _other_files(settings: Settings) -> dict[str, Path]:
    return {"models": catalog.copies_folder(settings), "secret-key": settings.data_dir / "secret-key"}


def _copy(source: Path, target: Path) -> None:
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("partial-*"))
    elif source.exists():
        shutil.copy(source, target)


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return content_hash(file)
