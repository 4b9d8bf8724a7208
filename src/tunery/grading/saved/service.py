"""Graders that a tenant saves under a name. Each change adds a version, and a version never changes."""

import time

from sqlalchemy import func, update
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from tunery.core import record_sizes
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, count, owned, page
from tunery.grading.tables import GraderRow, MarkRow
from tunery.schemas.base import Deleted, Page
from tunery.schemas.graders import AnyGrader
from tunery.schemas.saved import SavedGrader

MAX_VERSIONS = 10_000


def save_grader(
    platform: Platform, tenant_id: str, name: str, grader: AnyGrader, expected_version: int | None = None
) -> SavedGrader:
    """Save the grader as the name's next version. If the latest version is the same, return that one instead.

    That also holds if `expected_version` is out of date, so that a request whose reply was lost can be sent again.
    """
    definition = grader.model_dump(mode="json", exclude_none=True, exclude={"name"})
    with platform.db.write() as session:
        if latest := session.exec(_latest(tenant_id).where(GraderRow.name == name)).first():
            if latest.grader == definition:
                return _describe(latest)
            latest.replaced_at = time.time()
        if expected_version not in (None, latest.version if latest else 0):
            change = f"Version {latest.version} of {name} was saved" if latest else f"The grader {name} was deleted"
            raise ApiError(409, f"{change} meanwhile, so nothing was saved.", "expected_version", "grader_changed")
        if count(session, owned(GraderRow, tenant_id)) >= MAX_VERSIONS:
            raise ApiError(429, f"You have {MAX_VERSIONS:,} versions of graders, which is the limit. Delete a grader.")
        # Deleted versions count too, so that `name@3` in an old job never means another grader.
        highest = select(func.max(GraderRow.version)).where(GraderRow.tenant_id == tenant_id, GraderRow.name == name)
        version = (session.exec(highest).one() or 0) + 1
        row = GraderRow(id=new_id("grader-"), tenant_id=tenant_id, name=name, version=version, grader=definition)
        session.add(row)
        record_sizes.add(session, "graders", row, record_sizes.size_of(row))
        return _describe(row)


def find(session: Session, tenant_id: str, name: str, version: int | None = None) -> SavedGrader:
    """Return the given version of a saved grader, by default the latest, or raise 404."""
    query = owned(GraderRow, tenant_id).where(GraderRow.version == version) if version else _latest(tenant_id)
    if row := session.exec(query.where(GraderRow.name == name)).first():
        return _describe(row)
    description = f"{name!r:.100}" + (f" and the version {version}" if version else "")
    raise ApiError(404, f"No grader has the name {description}. List your graders to find it.", "grader", "not_found")


def saved_name_of(session: Session, tenant_id: str, pinned_name: str) -> str | None:
    """Return the name of the saved grader that a job's grader was copied from, or None.

    A copy is named like `refunds@3`, which gives "refunds" for as long as that grader is still saved.
    """
    name = pinned_name.rpartition("@")[0]
    return name if session.exec(_latest(tenant_id).where(GraderRow.name == name)).first() else None


def get_grader(platform: Platform, tenant_id: str, name: str, version: int | None) -> SavedGrader:
    with platform.db.read() as session:
        return find(session, tenant_id, name, version)


def list_graders(platform: Platform, tenant_id: str, paging: Paging, name: str | None = None) -> Page[SavedGrader]:
    """List the latest version of each saved grader, or, if `name` is given, every version of that grader."""
    with platform.db.read() as session:
        query = _latest(tenant_id)
        if name is not None:
            query = owned(GraderRow, tenant_id).where(GraderRow.name == find(session, tenant_id, name).name)
        rows, more = page(session, query, GraderRow, tenant_id, paging)
    return Page.of([_describe(row) for row in rows], more)


def delete_grader(platform: Platform, tenant_id: str, name: str, expected_version: int | None = None) -> Deleted:
    """Delete every version of a grader. Jobs, evaluations and other saved graders keep their own copies of it."""
    with platform.db.write() as session:
        latest = find(session, tenant_id, name)
        if expected_version not in (None, latest.version):
            message = f"Version {latest.version} of {name} was saved meanwhile, so nothing was deleted."
            raise ApiError(409, message, "expected_version", "grader_changed")
        saved = owned(GraderRow, tenant_id).where(GraderRow.name == name).with_only_columns(col(GraderRow.id))
        record_sizes.forget(session, *session.scalars(saved))
        versions = update(GraderRow).where(col(GraderRow.tenant_id) == tenant_id, col(GraderRow.name) == name)
        session.exec(versions.values(deleted_at=time.time(), grader={}))
        marks = update(MarkRow).where(col(MarkRow.tenant_id) == tenant_id, col(MarkRow.grader) == name)
        session.exec(marks.values(grader=None))
    return Deleted(id=name, object="grader")


def _latest(tenant_id: str) -> SelectOfScalar[GraderRow]:
    return owned(GraderRow, tenant_id).where(col(GraderRow.replaced_at).is_(None))


def _describe(row: GraderRow) -> SavedGrader:
    grader = {**row.grader, "name": f"{row.name}@{row.version}"}
    return SavedGrader(id=row.id, created_at=int(row.created_at), name=row.name, version=row.version, grader=grader)
