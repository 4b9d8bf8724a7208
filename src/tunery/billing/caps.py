"""Decides whether a tenant or a key may spend any more.

Spending stops when a monthly cap is reached, or when the tenant is suspended for not paying. An `Allowance` holds the
caps that apply to one caller, and the time of its suspension.
"""

import time
from collections.abc import Collection, Mapping

from sqlmodel import Session, col, select

from tunery.accounts.callers import Allowance, Cap
from tunery.accounts.tables import KeyRow, TenantRow
from tunery.billing.months import this_month
from tunery.billing.tables import SpendRow
from tunery.core.errors import ApiError
from tunery.schemas.usage import in_dollars


def spent(session: Session, tenant_id: str, owner_id: str, month: str = "") -> float:
    """Return the micro-dollars spent by a key, a job or (with an empty `owner_id`) the whole tenant.

    This reads one row, however large the ledger is. For a job, leave `month` out.
    """
    row = session.get(SpendRow, (tenant_id, owner_id, month), populate_existing=True)
    return row.micros if row else 0.0


def spent_by(session: Session, tenant_id: str, owner_ids: Collection[str], month: str = "") -> dict[str, float]:
    """Return the micro-dollars spent by each of these jobs or evaluations, or by keys in a `month`, in one query."""
    query = select(SpendRow.owner_id, SpendRow.micros).filter_by(tenant_id=tenant_id, month=month)
    return dict.fromkeys(owner_ids, 0.0) | dict(session.exec(query.where(col(SpendRow.owner_id).in_(owner_ids))).all())


def spent_this_month(session: Session, tenant_id: str, allowance: Allowance) -> dict[str, float]:
    """Return this month's spending for each cap, by the cap's key id, which is empty for the whole tenant."""
    return {owner: spent(session, tenant_id, owner, this_month()) for owner in {cap.key_id for cap in allowance.caps}}


def spending_error(session: Session, tenant_id: str, key_id: str, unbilled: float = 0) -> ApiError | None:
    """Return the 402 error that stops this tenant and key from spending, or None if they may spend.

    `unbilled` is micro-dollars that have been used but are not in the ledger yet.
    """
    allowance = Allowance.of(session.get_one(TenantRow, tenant_id), session.get(KeyRow, key_id))
    spending = spent_this_month(session, tenant_id, allowance)
    return allowance_error(allowance, {owner: micros + unbilled for owner, micros in spending.items()})


def require_under_cap(session: Session, tenant_id: str, key_id: str) -> None:
    """Raise a 402 error if the tenant is suspended, or if it or the key has reached a monthly cap."""
    if error := spending_error(session, tenant_id, key_id):
        raise error


def require_paid(allowance: Allowance) -> None:
    """Raise a 402 error if the tenant is suspended for not paying. Caps are not checked."""
    if error := allowance_error(Allowance(stops_at=allowance.stops_at), {}):
        raise error


def allowance_error(allowance: Allowance, spending: Mapping[str, float]) -> ApiError | None:
    """Return the 402 error for a suspension or for a cap that `spending` has reached, or None."""
    if allowance.stops_at and allowance.stops_at <= time.time():
        message = (
            "This account is suspended, because a payment failed or its subscription ended. Its data is kept. "
            "To check the subscription, run: tunery billing status"
        )
        return ApiError(402, message, code="payment_required")
    if reached := [cap for cap in allowance.caps if round(spending[cap.key_id]) >= cap.micros]:
        return ApiError(402, " ".join(map(_explain_cap, reached)), code="monthly_cap_reached")
    return None


def _explain_cap(cap: Cap) -> str:
    """Say that the cap has been reached, and how to raise it.

    A train key is named, because the message also goes to the teammates who follow or resume its job.
    """
    key = f"The key “{cap.train_key_name}”" if cap.train_key_name else "This key"
    command = f"tunery keys cap {cap.key_id} DOLLARS" if cap.key_id else "tunery billing cap DOLLARS"
    if cap.set_by_operator:
        advice = "Ask the operator to raise it, or wait"
    elif cap.train_key_name:
        advice = f"Anyone who has a full key can raise it with `{command}`. Otherwise, wait"
    else:
        advice = f"Raise it with `{command}`, or wait"
    return (
        f"{key if cap.key_id else 'This account'} has reached its monthly cap of {in_dollars(cap.micros)}. "
        f"{advice} for the first of next month (UTC)."
    )
