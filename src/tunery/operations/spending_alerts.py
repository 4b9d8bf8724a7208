"""Tells a tenant's webhooks when its spending passes a share of a cap or a budget."""

from collections.abc import Iterator

from sqlmodel import Session, col, or_, select

from tunery.accounts.callers import Allowance
from tunery.accounts.tables import KeyRow, TenantRow
from tunery.accounts.webhooks import service as webhooks
from tunery.accounts.webhooks.tables import WebhookRow
from tunery.billing.months import this_month
from tunery.billing.tables import SpendRow
from tunery.core.platform import Platform
from tunery.trainer_jobs.jobs.references import UNFINISHED
from tunery.trainer_jobs.jobs.tables import JobRow

PERCENTS = (50, 80, 100)


def announce(platform: Platform) -> None:
    """Each once for a month and a limit, unless a credit undoes it. Of several passed at once, only the highest."""
    with platform.db.read() as session:
        due = [(kind, row, limit) for kind, row, limit in _limited(session) if _moved(row, limit)]
    for kind, seen, limit in due:
        with platform.db.write() as session:
            row = session.get_one(SpendRow, (seen.tenant_id, seen.owner_id, seen.month))
            before = row.announced_percent if row.announced_limit == limit else 0
            row.announced_limit, row.announced_percent = limit, (percent := _passed(row, limit))
            if percent > before:
                data = {"id": row.owner_id or row.tenant_id, "scope": kind, "month": row.month or None}
                amounts = {"percent": percent, "limit_micros": limit, "spent_micros": round(row.micros)}
                webhooks.emit(session, row.tenant_id, "spending.threshold", data | amounts)


def _passed(row: SpendRow, limit: int) -> int:
    return max((each for each in PERCENTS if round(row.micros) >= limit * each / 100), default=0)


def _moved(row: SpendRow, limit: int) -> bool:
    percent = _passed(row, limit)
    return percent != row.announced_percent or (percent > 0 and limit != row.announced_limit)


def _limited(session: Session) -> Iterator[tuple[str, SpendRow, int]]:
    listening = col(SpendRow.tenant_id).in_(select(WebhookRow.tenant_id).where(col(WebhookRow.deleted_at).is_(None)))
    monthly = col(SpendRow.month) == this_month()
    tenants = select(SpendRow, TenantRow).join(TenantRow).where(listening, monthly, SpendRow.owner_id == "")
    for row, tenant in session.exec(tenants):
        if caps := Allowance.of(tenant, None).caps:
            yield "account", row, min(cap.micros for cap in caps)
    keys = select(SpendRow, KeyRow.monthly_cap_micros).join(KeyRow, col(KeyRow.id) == SpendRow.owner_id).where(monthly)
    jobs = select(SpendRow, JobRow.budget_micros).join(JobRow, col(JobRow.id) == SpendRow.owner_id)
    for kind, query, limit in [
        ("key", keys, KeyRow.monthly_cap_micros),
        ("job", jobs.where(col(JobRow.status).in_(UNFINISHED)), JobRow.budget_micros),
    ]:
        near = or_(col(limit) <= 2 * col(SpendRow.micros) + 1, col(SpendRow.announced_percent) > 0)
        for row, micros in session.exec(query.where(listening, col(limit).is_not(None), near)):
            yield kind, row, micros or 0
