"""The tables of adapters, and of the trainers that give names to theirs."""

from sqlalchemy import BigInteger, Index, UniqueConstraint
from sqlmodel import Field

from tunery.core.tables import Owned


class AdapterRow(Owned, table=True):
    """Immutable. A job's model and its last checkpoint are two rows with one `blob_prefix`."""

    __tablename__ = "adapters"
    __table_args__ = (UniqueConstraint("tenant_id", "model"), Index(None, "tenant_id", "created_at"))

    model: str
    base_model_id: str = Field(foreign_key="base_models.id")
    job_id: str | None = Field(index=True)
    step: int | None
    rank: int
    alpha: int
    size: int = Field(sa_type=BigInteger)
    blob_prefix: str
    thinking: bool = False


class TrainerRow(Owned, table=True):
    """A name for the checkpoints of a job that learns from the tenant's own episodes."""

    __tablename__ = "trainers"
    __table_args__ = (Index(None, "tenant_id", "name"),)

    name: str
    job_id: str = Field(unique=True)
    base_model_id: str = Field(foreign_key="base_models.id")
    start_adapter_id: str | None = Field(foreign_key="adapters.id")
    idle_seconds: float
    max_staleness: int
    stepped_at: float = 0
