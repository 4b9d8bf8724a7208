"""The table of room that is held for uploads."""

from sqlalchemy import BigInteger, Index
from sqlmodel import Field, col

from tunery.core.tables import Owned
from tunery.trainer_jobs.jobs.tables import JobRow

# A job's row is wide, so the rollouts' sizes are added up from this index alone.
Index(None, col(JobRow.tenant_id), col(JobRow.rollout_bytes))


class ReservationRow(Owned, table=True):
    """Room in a tenant's quota that is held for one upload. It expires if the upload's server dies."""

    __tablename__ = "storage_reservations"
    __table_args__ = (Index(None, "tenant_id"),)

    size: int = Field(sa_type=BigInteger)  # in bytes
    expires_at: float
