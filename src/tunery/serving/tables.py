"""Adapters, aliases and pools."""

from sqlalchemy import BigInteger, Index, UniqueConstraint
from sqlmodel import Field

from tunery.core.tables import Leased, Owned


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


class AliasRow(Owned, table=True):
    """One version of an alias. It holds models' names, which are never given to other weights."""

    __tablename__ = "aliases"
    __table_args__ = (UniqueConstraint("tenant_id", "name", "version"), Index(None, "tenant_id", "replaced_at", "name"))

    name: str
    version: int
    model: str
    canary_model: str | None
    canary_weight: float
    rollback_to: int | None
    replaced_at: float | None = None

    @property
    def targets(self) -> tuple[str, str | None, float]:
        return self.model, self.canary_model, self.canary_weight


class PoolRow(Leased, table=True):
    """The engines of one base model. Each replica is an attempt that the pool owns."""

    __tablename__ = "pools"

    base_model_id: str = Field(foreign_key="base_models.id")
    demand_at: float
    failures: int = 0
    failed_at: float | None = None
