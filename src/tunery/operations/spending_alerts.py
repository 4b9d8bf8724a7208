"""Sends the `spending.threshold` webhook when spending reaches 50%, 80% or 100% of a monthly cap or a job's budget."""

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


def send_spending_alerts(platform: Platform) -> None:
    """Queue an event for each limit whose spending has reached a new threshold.

    A threshold is announced once for each month and each value of the limit, unless a credit takes the spending back
    below it. If several thresholds were passed at once, only the highest is announced.
    """
    with platform.db.read() as session:
        candidates = list(_spending_with_limits(session))
    for scope, stale_row, limit in candidates:
        if not _differs_from_announced(stale_row, limit):
            continue
        with platform.db.write() as session:
            row = session.get_one(SpendRow, (stale_row.tenant_id, stale_row.owner_id, stale_row.month))
            previous_percent = row.announced_percent if row.announced_limit == limit else 0
            row.announced_limit = limit
            row.announced_percent = percent = _threshold_reached(row, limit)
            if percent > previous_percent:
                data = {"id": row.owner_id or row.tenant_id, "scope": scope, "month": row.month or None}
                amounts = {"percent": percent, "limit_micros": limit, "spent_micros": round(row.micros)}
                webhooks.emit(session, row.tenant_id, "spending.threshold", data | amounts)


def _threshold_reached(row: SpendRow, limit: int) -> int:
    """Return the highest of `PERCENTS` that the spending has reached, or 0."""
    return max((percent for percent in PERCENTS if round(row.micros) >= limit * percent / 100), default=0)


def _differs_from_announced(row: SpendRow, limit: int) -> bool:
    percent = _threshold_reached(row, limit)
    return percent != row.announced_percent or (percent > 0 and limit != row.announced_limit)


def _spending_with_limits(session: Session) -> Iterator[tuple[str, SpendRow, int]]:
    """Yield the scope, the spending and the limit of each account, key and job that may need an alert."""
    has_webhook = col(SpendRow.tenant_id).in_(select(WebhookRow.tenant_id).where(col(WebhookRow.deleted_at).is_(None)))
    in_this_month = col(SpendRow.month) == this_month()
    # A tenant's total spending is in the row whose `owner_id` is empty. Other rows are a key's or a job's.
    tenants = select(SpendRow, TenantRow).join(TenantRow).where(has_webhook, in_this_month, SpendRow.owner_id == "")
    for row, tenant in session.exec(tenants):
        if caps := Allowance.of(tenant, None).caps:
            yield "account", row, min(cap.micros for cap in caps)
    keys = select(SpendRow, KeyRow.monthly_cap_micros).join(KeyRow, col(KeyRow.id) == SpendRow.owner_id)
    jobs = select(SpendRow, JobRow.budget_micros).join(JobRow, col(JobRow.id) == SpendRow.owner_id)
    for scope, query, limit in [
        ("key", keys.where(in_this_month), KeyRow.monthly_cap_micros),
        ("job", jobs.where(col(JobRow.status).in_(UNFINISHED)), JobRow.budget_micros),
    ]:
        # A row matters only if it has about reached 50% of its limit, or has an announced threshold to reset.
        near = or_(col(limit) <= 2 * col(SpendRow.micros) + 1, col(SpendRow.announced_percent) > 0)
        for row, micros in session.exec(query.where(has_webhook, col(limit).is_not(None), near)):
            yield scope, row, micros or 0
