"""The tables of archived months, and of the files that hold their charges."""

from sqlalchemy import JSON, BigInteger, Index
from sqlmodel import Field

from tunery.core.tables import Leased, Record

BLOB_KIND = "ledger"


class ArchiveRow(Leased, table=True):
    """A month that the operator has asked to archive. Its id is the month."""

    __tablename__ = "ledger_archives"

    status: str = "archiving"
    done_through: str = ""  # the id of the last tenant that this pass over the month's tenants has finished with
    waiting_for: dict[str, str] = Field(default={}, sa_type=JSON)  # why each tenant was passed over, by its id
    charges: int = Field(default=0, sa_type=BigInteger)
    size: int = Field(default=0, sa_type=BigInteger)  # in bytes


class PartRow(Record, table=True):
    """One file of an archive. It holds charges of one tenant and one month, and never changes."""

    __tablename__ = "ledger_parts"
    __table_args__ = (Index(None, "tenant_id", "last_at"),)

    tenant_id: str = Field(foreign_key="tenants.id")
    month: str
    # The times of its first and its last charge.
    first_at: float
    last_at: float

    @property
    def blob_key(self) -> str:
        return f"tenants/{self.tenant_id}/{BLOB_KIND}/{self.month}/{self.id}.jsonl.gz"
