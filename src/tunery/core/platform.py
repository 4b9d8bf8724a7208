"""`Platform` bundles the settings, the database, the blob store and compute as one value to pass around."""

import time
from dataclasses import dataclass, field
from functools import cached_property

from tunery.core.blobs import BlobStore
from tunery.core.compute.types import Compute
from tunery.core.database import Database
from tunery.core.disk import Disk
from tunery.core.settings import Settings


@dataclass(frozen=True)
class Platform:
    settings: Settings
    db: Database
    blobs: BlobStore
    compute: Compute
    internal_url: str  # where workloads reach this server
    started_at: float = field(default_factory=time.time)

    @cached_property
    def disk(self) -> Disk:
        return Disk(self.settings, self.db.folder)
