"""Archives a month of a large ledger while charges are being written, on SQLite and PostgreSQL."""

import argparse
import itertools
import resource
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

from sqlalchemy import text

from benchmarks.ledger import MONTH, START, fill
from tests.support import postgres
from tunery.billing import ledger
from tunery.billing.archive import reconciler, service
from tunery.billing.archive.tables import ArchiveRow
from tunery.billing.statements import statement
from tunery.billing.usage import report
from tunery.core import leases
from tunery.core.ids import new_id
from tunery.core.settings import DAY, Settings
from tunery.operations.startup import open_platform
from tunery.schemas.usage import UsageFilter

# This is the dearest report after archiving, since it needs nearly two whole days of single charges.
TWO_PARTIAL_DAYS = UsageFilter(start_time=START + DAY + 1, end_time=START + 3 * DAY - 1, group_by=["key"])


def read(platform, tenant_id):
    """Return the statement and the dearest report, and the seconds that the report took."""
    with platform.db.read() as session:
        bill = statement(session, tenant_id, MONTH)
    began = time.perf_counter()
    return (bill, report(platform, tenant_id, TWO_PARTIAL_DAYS)), time.perf_counter() - began


def charge_times(platform, tenant_id, keep_going):
    """Write a charge every 10 ms, and return the milliseconds that each took."""
    times = []
    while keep_going():
        began = time.perf_counter()
        with platform.db.write(exclusive=False) as session:
            ledger.append(session, [ledger.Charge(tenant_id, "input_tokens", new_id("chatcmpl-"), 1, 1, "m")])
        times.append(1000 * (time.perf_counter() - began))
        time.sleep(0.01)
    return f"median {statistics.median(times):.1f} ms, slowest {max(times):.0f} ms"


def measure(platform, tenant_id):
    def archive():
        while leases.step_once(platform.db, ArchiveRow, lambda lease: reconciler.step(platform, lease)):
            pass

    before, seconds_before = read(platform, tenant_id)
    count = itertools.count()
    print(f"  a charge alone: {charge_times(platform, tenant_id, lambda: next(count) < 200)}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    service.archive(platform, MONTH)
    began = time.perf_counter()
    thread = threading.Thread(target=archive)
    thread.start()
    print(f"  a charge while archiving: {charge_times(platform, tenant_id, thread.is_alive)}")
    seconds = time.perf_counter() - began
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak) / 1024
    done = service.get_archive(platform, MONTH)
    print(
        f"  {done.charges:,} charges in {seconds:.0f} s, into {done.bytes / 1e6:.1f} MB; peak memory +{growth:.0f} MB"
    )
    after, seconds_after = read(platform, tenant_id)
    assert done.status == "archived" and after == before
    print(f"  a report over two partial days: {seconds_before:.2f} s before, {seconds_after:.2f} s after", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    for kind in ("SQLite", "PostgreSQL"):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = stack.enter_context(postgres.server(durable=False)) if kind == "PostgreSQL" else None
            settings = Settings(data_dir=folder, database_url=server and server.new_database())
            platform, tenant_id = fill(stack.enter_context(open_platform(settings, "")), rows)
            # Real requests' ids are random, which makes their rows dearer to delete and to compress.
            random_id = "lower(hex(randomblob(12)))" if kind == "SQLite" else "substr(md5(source_key), 1, 24)"
            with platform.db.write() as session:
                session.connection().execute(text(f"UPDATE ledger SET source_key = 'chatcmpl-' || {random_id}"))
            print(kind)
            measure(platform, tenant_id)


if __name__ == "__main__":
    main()
