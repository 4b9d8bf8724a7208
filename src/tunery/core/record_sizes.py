"""Running totals of the bytes that a tenant's objects take, for the objects whose own rows have no size.

They are jobs, evaluations, saved graders and bundles. A job's total covers the rows that belong to it, such as its
events. The `storage` package adds the totals up, so that checking a quota reads none of those rows.
"""

from typing import Literal

from pydantic_core import to_json
from sqlalchemy import BigInteger, Index, delete
from sqlmodel import Field, Session, SQLModel, col

from tunery.core.database import upsert
from tunery.core.tables import Owned

# The space that a database row takes besides its text: its ids, and their entries in the indexes.
ROW_BYTES = 400
RecordKind = Literal["jobs", "evaluations", "graders", "bundles"]


class RecordSizeRow(Owned, table=True):
    """The size of one object, under that object's id. The row is deleted with the object."""

    __tablename__ = "record_sizes"
    __table_args__ = (Index(None, "tenant_id", "kind", "size"),)

    kind: str
    size: int = Field(sa_type=BigInteger)  # in bytes


def size_of(row: SQLModel) -> int:
    """Return about how many bytes a row takes in the database."""
    return ROW_BYTES + len(to_json(row.model_dump()))


def add(session: Session, kind: RecordKind, owner: Owned, size: int) -> None:
    """Add `size` bytes, which may be negative, to the total of `owner`."""
    values = {"id": owner.id, "tenant_id": owner.tenant_id, "created_at": owner.created_at, "kind": kind, "size": size}
    insert = upsert(session.get_bind().dialect.name, RecordSizeRow).values(values)
    session.exec(insert.on_conflict_do_update(index_elements=["id"], set_={"size": RecordSizeRow.size + size}))


def forget(session: Session, *owner_ids: str) -> None:
    """Stop counting objects that have been deleted."""
    session.exec(delete(RecordSizeRow).where(col(RecordSizeRow.id).in_(owner_ids)))
