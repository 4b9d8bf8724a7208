"""The table of dedicated deployments."""

from typing import Any, cast

from sqlalchemy import JSON, BigInteger, Index, UniqueConstraint
from sqlmodel import Field

from tunery.core.tables import Leased, Owned
from tunery.schemas.models import Precision


class DeploymentRow(Owned, Leased, table=True):
    __tablename__ = "deployments"
    __table_args__ = (UniqueConstraint("tenant_id", "model"), Index(None, "tenant_id", "created_at"))

    # What was asked for. The API writes these.
    key_id: str
    model: str
    source_model: str
    base_model_id: str = Field(foreign_key="base_models.id")
    adapter_id: str | None = Field(foreign_key="adapters.id", index=True)
    asked_precision: str
    min_replicas: int
    max_replicas: int

    # How it is going. Only the reconciler changes these.
    status: str = Field(default="queued", index=True)
    failures: int = 0
    error: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    merge: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    merge_attempt_id: str | None = None
    merged_at: float | None = None
    size: int = Field(default=0, sa_type=BigInteger)  # of the merged weights

    @property
    def precision(self) -> Precision | None:
        """What it is served in, where that is settled and is not left to the hardware profile."""
        if self.merge:
            return cast(Precision, self.merge["precision"])
        return None if self.adapter_id or self.asked_precision == "auto" else cast(Precision, self.asked_precision)

    @property
    def pool_id(self) -> str:
        return f"dedicated:{self.id}"

    @property
    def blob_prefix(self) -> str:
        return f"tenants/{self.tenant_id}/deployments/{self.id}/"

    @property
    def weights_prefix(self) -> str:
        return f"{self.blob_prefix}{self.merge_attempt_id}/"
