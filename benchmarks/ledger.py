"""The cap check and the month's usage, with 100,000 and with 10 million ledger rows, on SQLite and PostgreSQL."""

import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from sqlalchemy import text

from tests.support import postgres
from tunery.accounts import keys, tenants
from tunery.billing import caps, months
from tunery.billing.statements import statement
from tunery.billing.usage import usage
from tunery.core.settings import DAY, Settings
from tunery.operations.startup import open_platform
from tunery.schemas.keys import KeyRequest
from tunery.schemas.tenants import TenantChanges
from tunery.schemas.usage import UsageFilter

SIZES = (100_000, 10_000_000)
ROUNDS = 40
MONTH, KEYS, MODELS = "2026-03", 20, 5
START, END = months.bounds(MONTH)
# The rows are inserted in SQL, since `ledger.append` would take a quarter of an hour.
# `fill` checks the totals against the rows.
FILL = [
    """INSERT INTO ledger (tenant_id, meter, source_key, created_at, model, job_id, key_id, rate, quantity)
    WITH RECURSIVE numbers(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {size})
    SELECT :tenant, CASE n % 2 WHEN 0 THEN 'input_tokens' ELSE 'output_tokens' END, 'chatcmpl-' || (100000000 + n),
        {START} + n * {gap}, 'model-' || (n / 2 % {MODELS}), '', 'key-' || (n / 10 % {KEYS}), 50000, 1 + n % 97
    FROM numbers""",
    """INSERT INTO ledger_totals (tenant_id, day, meter, model, job_id, key_id, rate, quantity)
    SELECT tenant_id, FLOOR(created_at / {DAY}), meter, model, job_id, key_id, rate, SUM(quantity) FROM ledger
    GROUP BY 1, 2, 3, 4, 5, 6, 7""",
    """INSERT INTO spending (tenant_id, owner_id, month, micros)
    SELECT tenant_id, key_id, :month, SUM(quantity * rate) / 1e6 FROM ledger_totals GROUP BY 1, 2
    UNION ALL SELECT tenant_id, '', :month, SUM(quantity * rate) / 1e6 FROM ledger_totals GROUP BY 1""",
    "ANALYZE",
]


def fill(platform, size):
    """Fill the ledger with `size` rows. One tenant and one month hold every row, which is the hardest case."""
    tenant_id = tenants.create_tenant(platform, "acme", None).id
    tenants.change_tenant(platform, tenant_id, TenantChanges(monthly_cap_micros=10**15))
    expected = sum(1 + n % 97 for n in range(size))
    with platform.db.write() as session:
        keys.issue(session, tenant_id, KeyRequest(name="capped", monthly_cap_micros=10**15), "key-0")
        for template in FILL:
            sql = template.format(START=START, DAY=DAY, KEYS=KEYS, MODELS=MODELS, size=size, gap=(END - START) / size)
            session.connection().execute(text(sql), {"tenant": tenant_id, "month": MONTH})
        assert sum(line.quantity for line in statement(session, tenant_id, MONTH).lines) == expected
    return platform, tenant_id


def main():
    caps.this_month = lambda: MONTH
    month = {"start_time": START, "end_time": END}
    reads = {
        "cap check": lambda session, tenant: caps.spending_error(session, tenant, "key-0"),
        "month's usage": lambda session, tenant: usage(session, tenant, UsageFilter(**month)),
        "by day and key": lambda session, tenant: usage(session, tenant, UsageFilter(**month, group_by=["day", "key"])),
        "statement": lambda session, tenant: statement(session, tenant, MONTH),
    }
    for kind in ("SQLite", "PostgreSQL"):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            server = stack.enter_context(postgres.server(durable=False)) if kind == "PostgreSQL" else None
            sides = []
            for size in SIZES:
                settings = Settings(data_dir=folder / str(size), database_url=server and server.new_database())
                sides.append(fill(stack.enter_context(open_platform(settings, "")), size))
            for name, read in reads.items():
                times = [[], []]
                for _ in range(ROUNDS):
                    for own, (platform, tenant_id) in zip(times, sides, strict=True):
                        began = time.perf_counter()
                        with platform.db.read() as session:
                            read(session, tenant_id)
                        own.append(1000 * (time.perf_counter() - began))
                small, large = map(statistics.median, times)
                print(f"{kind:<11}{name:<16}{small:8.2f} ms {large:8.2f} ms {large / small:6.2f}x", flush=True)


if __name__ == "__main__":
    main()
