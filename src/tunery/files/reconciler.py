"""The file reconciler: a background loop that removes the content of deleted and expired files."""

import time

from tunery.core.leases import Lease
from tunery.core.platform import Platform
from tunery.files.service import FindUsers
from tunery.files.tables import FileRow

IN_USE_RETRY_SECONDS = 300


def step(platform: Platform, find_users: FindUsers, lease: Lease[FileRow]) -> float | None:
    """Remove the content of a file that has been deleted or has expired, which is when its row comes due.

    If unfinished work still needs the file, return the seconds to wait before trying again.
    """
    with lease.write() as (session, row):
        if find_users(session, row.tenant_id, row.id):
            return IN_USE_RETRY_SECONDS
        row.deleted_at = row.deleted_at or time.time()
    platform.blobs.delete(row.blob_key)
    return None
