"""Adjustments: credits and corrections to a tenant's bill.

The ledger is never edited, so each adjustment is a new row of it, dated when the adjustment is made.
"""

from sqlalchemy import Float, cast, func
from sqlmodel import Session, col, select

from tunery.accounts.tenants import find_tenant
from tunery.billing import ledger
from tunery.billing.tables import MILLION, LedgerRow, TotalRow
from tunery.core import idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import new_id
from tunery.core.platform import Platform
from tunery.schemas.billing import Adjustment, AdjustmentRequest


def adjust(platform: Platform, tenant: str, request: AdjustmentRequest, idempotency_key: str | None) -> Adjustment:
    """Make an operator's adjustment. If it names a job, it counts against that job's budget and its API key's cap."""
    if not request.amount_micros:
        raise ApiError(400, "amount_micros: must not be zero", "amount_micros")
    adjustment_id = new_id("adjustment-")
    with platform.db.write() as session:
        tenant_id = find_tenant(session, tenant).id
        key_id = _main_payer(session, tenant_id, request.job_id) if request.job_id else ""
        scope = f"{tenant_id}/adjustments"
        adjustment_id = idempotency.replay_id(session, scope, idempotency_key, request, adjustment_id) or adjustment_id
        record(session, tenant_id, adjustment_id, request, key_id)
        return _describe(session.get_one(LedgerRow, (tenant_id, "adjustments", adjustment_id)))


def _main_payer(session: Session, tenant_id: str, job_id: str) -> str:
    """Return the key that has paid the most for a job. Several have paid if a train key resumed another key's job."""
    paid = func.sum(cast(TotalRow.quantity, Float) * TotalRow.rate)
    payers = select(TotalRow.key_id).filter_by(tenant_id=tenant_id, job_id=job_id).group_by(TotalRow.key_id)
    key_id = session.exec(payers.order_by(paid.desc()).limit(1)).first()
    if key_id is None:
        raise ApiError(404, f"This tenant has no charges for {job_id!r:.100}.", "job_id", "not_found")
    return key_id


def record(session: Session, tenant_id: str, adjustment_id: str, request: AdjustmentRequest, key_id: str) -> None:
    """Append an adjustment to the ledger. Recording the same id again adds nothing."""
    charge = ledger.Charge(
        tenant_id=tenant_id,
        meter="adjustments",
        source_key=adjustment_id,
        quantity=request.amount_micros,
        rate=MILLION,  # rates are per million units, so the quantity is the amount
        model="",
        key_id=key_id,
        job_id=request.job_id or "",
        note=request.reason,
    )
    ledger.append(session, [charge])


def between(session: Session, tenant_id: str, start: int, end: int) -> list[Adjustment]:
    """Return the tenant's adjustments from `start` up to but not including `end`, oldest first."""
    # The times are compared in Python. In SQL, the database might choose the index on time and read the whole month.
    rows = session.exec(
        select(LedgerRow).where(LedgerRow.tenant_id == tenant_id, col(LedgerRow.meter) == "adjustments")
    )
    return [_describe(row) for row in sorted(rows, key=lambda row: row.created_at) if start <= row.created_at < end]


def _describe(row: LedgerRow) -> Adjustment:
    return Adjustment(
        id=row.source_key,
        created_at=int(row.created_at),
        amount_micros=row.quantity,
        reason=row.note or "",
        job_id=row.job_id or None,
    )
