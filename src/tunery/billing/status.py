"""A tenant's billing status: its spending this month, its caps and its subscription."""

from tunery.accounts.callers import Allowance, Caller
from tunery.accounts.tables import KeyRow, TenantRow
from tunery.billing import caps
from tunery.billing.months import this_month
from tunery.billing.statements import statement
from tunery.billing.stripe.subscriptions import customer_of
from tunery.core.platform import Platform
from tunery.schemas.billing import Account


def get_account(platform: Platform, caller: Caller) -> Account:
    tenant_id = caller.tenant_id
    with platform.db.read() as session:
        tenant = session.get_one(TenantRow, tenant_id)
        customer = customer_of(session, tenant_id)
        stops_at = Allowance.of(tenant, None).stops_at
        refusal = caps.spending_error(session, tenant_id, "")
        month = this_month()
        key = session.get(KeyRow, caller.key_id)
        key_cap = key.monthly_cap_micros if key else None
        no_subscription = "none" if platform.settings.stripe_key else None
        return Account(
            month=month,
            spent_micros=statement(session, tenant_id, month).total_micros,
            monthly_cap_micros=tenant.own_cap_micros,
            operator_cap_micros=tenant.monthly_cap_micros,
            key_cap_micros=key_cap,
            key_spent_micros=None if key_cap is None else round(caps.spent(session, tenant_id, caller.key_id, month)),
            subscription=customer.status if customer else no_subscription,
            suspends_at=int(stops_at) if stops_at else None,
            blocked=refusal.message if refusal else None,
        )


def set_cap(platform: Platform, caller: Caller, micros: int | None) -> Account:
    """Set the tenant's own monthly cap, or remove it with None. The operator's cap is separate."""
    with platform.db.write() as session:
        session.get_one(TenantRow, caller.tenant_id).own_cap_micros = micros
    return get_account(platform, caller)
