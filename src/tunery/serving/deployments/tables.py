"""The table of dedicated deployments."""

from typing import Any, cast

from sqlalchemy import JSON, BigInteger, Index, UniqueConstraint
from sqlmodel import Field

from tunery.core.tables import Leased, Owned
from tunery.schemas.models import Precision


class DeploymentRow(Owned, Leased, table=True):
    """A dedicated deployment: a base model, or an adapter merged into one, with its own pool of replicas."""

    __tablename__ = "deployments"
    __table_args__ = (UniqueConstraint("tenant_id", "model"), Index(None, "tenant_id", "created_at"))

    # What was asked for. The API writes these.
    key_id: str  # the API key that created the deployment, and that it spends under
    model: str  # the name that requests use for the deployment
    source_model: str  # the name of the adapter or base model that it was made from
    base_model_id: str = Field(foreign_key="base_models.id")
    adapter_id: str | None = Field(foreign_key="adapters.id", index=True)
    asked_precision: str  # a precision, or "auto"
    min_replicas: int
    max_replicas: int

    # The deployment's progress. Only the reconciler changes these.
    status: str = Field(default="queued", index=True)
    failures: int = 0  # how many merges have failed
    error: dict[str, Any] | None = Field(default=None, sa_type=JSON)
    merge: dict[str, Any] | None = Field(default=None, sa_type=JSON)  # the finished merge's files, precision and check
    merge_attempt_id: str | None = None  # the attempt (run of the merge workload) that wrote the weights
    merged_at: float | None = None
    size: int = Field(default=0, sa_type=BigInteger)  # of the merged weights, in bytes

    @property
    def precision(self) -> Precision | None:
        """The precision that is served. None until the merge has chosen it, or if the hardware profile decides."""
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
        """Where the merged weights are in the blob store."""
        return f"{self.blob_prefix}{self.merge_attempt_id}/"
