"""Decides whether a tenant's month is settled, which means that nothing still needs its rows to be in the ledger."""

from sqlmodel import Session, col, select

from tunery.accounts.tables import TenantRow
from tunery.billing import months
from tunery.billing.stripe import batches
from tunery.billing.stripe.subscriptions import customer_of
from tunery.billing.stripe.tables import BatchRow, CustomerRow
from tunery.billing.tables import LedgerRow
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow


def obstacle(settings: Settings, session: Session, tenant_id: str, month: str) -> str | None:
    """Return why a month that is over is not yet settled for the tenant, or None if it is."""
    running = select(AttemptRow.owner_id).where(
        col(AttemptRow.ended_at).is_(None),
        AttemptRow.kind == "train",
        AttemptRow.tenant_id == tenant_id,
        AttemptRow.created_at < months.bounds(month)[1],
    )
    if job_id := session.exec(running.limit(1)).first():
        return f"{job_id} has been running since then, and its judges' tokens may yet be refunded."
    if not (customer := customer_of(session, tenant_id)):
        return None
    exempt = session.get_one(TenantRow, tenant_id).payment_exempt
    if exempt and not settings.stripe_key:
        return None
    unconfirmed = select(BatchRow.id).where(
        BatchRow.tenant_id == tenant_id,
        BatchRow.month == month,
        col(BatchRow.status).in_(["pending"] if exempt else ["pending", *batches.FAILED]),
        col(BatchRow.invoiced_at).is_(None),
    )
    if _awaits_export(session, customer, month) or session.exec(unconfirmed.limit(1)).first():
        return f"Stripe is not known to have all of its usage. Run: tunery billing reconcile {month}"
    return None


def _awaits_export(session: Session, customer: CustomerRow, month: str) -> bool:
    """Return whether some of the month's rows may yet be put in a batch."""
    start, end = months.bounds(month)
    if customer.refreshed_at < end:  # a subscription may have begun that is not known here
        return True
    for meter in batches.METERS:
        for since, until in customer.periods:
            conditions = batches.unbatched_conditions(customer.tenant_id, meter, max(since, start), min(until, end))
            if session.exec(select(LedgerRow.source_key).where(*conditions).limit(1)).first() is not None:
                return True
    return False
