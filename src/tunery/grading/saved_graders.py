"""Graders saved by name. Each change is a new version, and a version never changes."""

import time

from sqlalchemy import func, update
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.core.scope import Paging, count, owned, page
from tunery.grading.tables import GraderRow, MarkRow
from tunery.schemas.base import Deleted, Page
from tunery.schemas.graders import AnyGrader
from tunery.schemas.saved import SavedGrader

MAX_VERSIONS = 10_000


def save_grader(platform: Platform, tenant_id: str, name: str, grader: AnyGrader) -> SavedGrader:
    """Saving what the latest version holds makes no new one."""
    definition = grader.model_dump(mode="json", exclude_none=True, exclude={"name"})
    with platform.db.write() as session:
        if latest := session.exec(_latest(tenant_id).where(GraderRow.name == name)).first():
            if latest.grader == definition:
                return _describe(latest)
            latest.replaced_at = time.time()
        if count(session, owned(GraderRow, tenant_id)) >= MAX_VERSIONS:
            raise ApiError(429, f"You have {MAX_VERSIONS:,} versions of graders, which is the limit. Delete a grader.")
        # Counted over deleted versions too, so that `name@3` in an old job never means another grader.
        highest = select(func.max(GraderRow.version)).where(GraderRow.tenant_id == tenant_id, GraderRow.name == name)
        version = (session.exec(highest).one() or 0) + 1
        row = GraderRow(id=new_id("grader-"), tenant_id=tenant_id, name=name, version=version, grader=definition)
        session.add(row)
        return _describe(row)


def find(session: Session, tenant_id: str, name: str, version: int | None = None) -> SavedGrader:
    query = owned(GraderRow, tenant_id).where(GraderRow.version == version) if version else _latest(tenant_id)
    if not (row := session.exec(query.where(GraderRow.name == name)).first()):
        which = f"{name!r:.100}" + (f" and the version {version}" if version else "")
        raise ApiError(404, f"No grader has the name {which}. List your graders to find it.", "grader", "not_found")
    return _describe(row)


def origin(session: Session, tenant_id: str, pinned_name: str) -> str | None:
    """The saved grader that a job's copy was made from, if any."""
    name = pinned_name.rpartition("@")[0]
    return name if session.exec(_latest(tenant_id).where(GraderRow.name == name)).first() else None


def get_grader(platform: Platform, tenant_id: str, name: str, version: int | None) -> SavedGrader:
    with platform.db.read() as session:
        return find(session, tenant_id, name, version)


def list_graders(platform: Platform, tenant_id: str, paging: Paging, name: str | None = None) -> Page[SavedGrader]:
    """The latest version of each, or every version of the one named."""
    with platform.db.read() as session:
        query = _latest(tenant_id)
        if name is not None:
            query = owned(GraderRow, tenant_id).where(GraderRow.name == find(session, tenant_id, name).name)
        rows, more = page(session, query, GraderRow, tenant_id, paging)
    return Page.of([_describe(row) for row in rows], more)


def delete_grader(platform: Platform, tenant_id: str, name: str) -> Deleted:
    """Jobs, evaluations and other saved graders keep their own copies."""
    with platform.db.write() as session:
        find(session, tenant_id, name)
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
