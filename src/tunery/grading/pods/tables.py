"""The table that says which tenants need a sandbox pod."""

from tunery.core.tables import Leased, Owned


class SandboxPodRow(Owned, Leased, table=True):
    """A tenant's need of a sandbox pod. Each pod that meets the need is an attempt of this row's."""

    __tablename__ = "sandbox_pods"

    needed_until: float = 0.0
    error: str | None = None  # why the last pod failed, if it did
