"""What a tenant stores, and the quota that limits it."""

from typing import Literal

from pydantic import Field

from tunery.schemas.base import Output

DEFAULT_QUOTA_BYTES = 50 * 10**9
MAX_QUOTA_BYTES = 10**15
Kind = Literal["files", "models", "deployments", "jobs", "evaluations", "graders", "bundles", "traffic"]
# Stored traffic is not listed by size. It has filters of its own.
ListedKind = Literal["files", "models", "deployments", "jobs", "evaluations", "graders", "bundles"]


class StorageLine(Output):
    """All that a tenant stores of one kind."""

    kind: str = Field(description="files, models, deployments, jobs, evaluations, graders, bundles or traffic.")
    bytes: int
    objects: int | None = Field(description="How many there are. Null for traffic, which is limited only by its size.")


class Storage(Output):
    object: Literal["storage"] = "storage"
    quota_bytes: int
    used_bytes: int
    uploading_bytes: int = Field(description="The room that is held for uploads in progress.")
    objects: int
    max_objects: int = Field(description="How many objects the quota allows, however small they are.")
    kinds: list[StorageLine]
    blocked: str | None = Field(description="Why nothing more can be stored, or null if there is room.")


class StoredItem(Output):
    """One stored object. A saved grader's id is its name, and it stands for all its versions."""

    id: str
    object: Literal["stored_item"] = "stored_item"
    created_at: int
    name: str | None
    bytes: int


def in_bytes(size: int) -> str:
    """Format a size for a message, in the decimal units in which storage is billed."""
    for unit, factor in [("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3)]:
        if size >= factor:
            return f"{size / factor:,.2f}".rstrip("0").removesuffix(".") + f" {unit}"
    return f"{size} bytes"
