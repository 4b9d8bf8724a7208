"""Finds, reads and writes the parts of an archive. A part is gzipped JSON Lines, with a ledger row on each line."""

import gzip
import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_core import from_json, to_json
from sqlmodel import Session, col, select

from tunery.billing.archive.tables import PartRow
from tunery.core.blobs import BlobStore
from tunery.core.settings import DAY
from tunery.core.slow_work import paced

# A month is archived no sooner than this after its end. Stripe may take three days to finalise the month's invoices.
MIN_AGE_DAYS = 7
MIN_AGE_SECONDS = MIN_AGE_DAYS * DAY

Entry = dict[str, Any]  # a ledger row's columns, by name


def between(session: Session, tenant_id: str, start: float, end: float) -> Sequence[PartRow]:
    """Return the tenant's parts that may hold a charge dated from `start` to `end`, both included."""
    query = select(PartRow).where(PartRow.tenant_id == tenant_id, PartRow.last_at >= start, PartRow.first_at <= end)
    return session.exec(query.order_by(col(PartRow.first_at))).all()


def covering(session: Session, moments: Sequence[tuple[str, float]]) -> list[list[PartRow]]:
    """Return, for each pair of a tenant's id and a time, the parts that may hold a charge of that time."""
    times = defaultdict(list)
    for tenant_id, moment in moments:
        times[tenant_id].append(moment)
    found = {tenant_id: between(session, tenant_id, min(own), max(own)) for tenant_id, own in times.items()}
    return [
        [part for part in found[tenant_id] if part.first_at <= moment <= part.last_at] for tenant_id, moment in moments
    ]


def read(blobs: BlobStore, part: PartRow) -> Iterator[Entry]:
    """Yield a part's charges. Call this outside any transaction, since the blob store may be slow."""
    with blobs.open(part.blob_key) as content:
        lines = gzip.decompress(content.read()).splitlines()
    return map(from_json, paced(lines))


def write(blobs: BlobStore, part: PartRow, entries: Sequence[Entry]) -> int:
    """Store a part's charges, check that they read back the same, and return the file's size."""
    content = gzip.compress(b"".join(to_json(entry) + b"\n" for entry in paced(entries)), compresslevel=6)
    blobs.put(part.blob_key, io.BytesIO(content))
    if list(read(blobs, part)) != list(entries):
        raise ValueError(f"{part.blob_key} does not read back as it was written")
    return len(content)
