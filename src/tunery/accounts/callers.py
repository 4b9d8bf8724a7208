"""Who is calling, and what they may do."""

import hmac
import time
from dataclasses import dataclass, replace

from pydantic import SecretStr
from sqlmodel import Session, select

from tunery.accounts.tables import ActionRow, AdminKeyRow, KeyRow, TenantRow
from tunery.accounts.tenants import find_tenant
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform


@dataclass(frozen=True)
class RateLimit:
    owner_id: str
    unit: str  # requests or tokens
    per_minute: int


@dataclass(frozen=True)
class Cap:
    key_id: str  # empty for the whole tenant
    micros: int
    operators: bool = False


@dataclass(frozen=True)
class Allowance:
    """What limits a caller's spending."""

    caps: tuple[Cap, ...] = ()
    stops_at: float | None = None  # for want of payment

    @classmethod
    def of(cls, tenant: TenantRow, key: KeyRow | None) -> "Allowance":
        given = [("", tenant.monthly_cap_micros, True), ("", tenant.own_cap_micros, False)]
        given += [(key.id, key.monthly_cap_micros, False)] if key else []
        caps = tuple(Cap(owner, micros, operators) for owner, micros, operators in given if micros is not None)
        return cls(caps, None if tenant.payment_exempt else tenant.payment_stops_at)


@dataclass(frozen=True)
class Caller:
    tenant_id: str
    key_id: str
    inference_only: bool = False
    models: frozenset[str] | None = None  # the names that its key may call, if it is limited
    base_models: frozenset[str] | None = None  # those that its tenant may use, if it is limited
    limits: tuple[RateLimit, ...] = ()
    job_id: str = ""  # the job or evaluation that its usage is billed under
    allowance: Allowance = Allowance()
    stores_traffic: bool = False

    def may_name(self, model: str) -> bool:
        return self.models is None or model in self.models

    def may_use(self, base_model: str) -> bool:
        return self.base_models is None or base_model in self.base_models

    def require_base(self, base_model: str) -> None:
        if not self.may_use(base_model):
            raise ApiError(
                403, f"This account may not use {base_model}. Ask the operator.", "model", "model_not_permitted"
            )


OPERATOR = Caller(tenant_id="", key_id="operator")


def is_configured(key: SecretStr | None, secret_hash: str) -> bool:
    return key is not None and hmac.compare_digest(digest(key.get_secret_value()), secret_hash)


def authenticate(platform: Platform, secret_hash: str) -> Caller:
    if is_configured(configured := platform.settings.admin_key, secret_hash):
        return OPERATOR
    with platform.db.read() as session:
        # Setting TUNERY_ADMIN_KEY retires the generated key, which is how a lost or leaked one is replaced.
        if not configured and session.get(AdminKeyRow, secret_hash) is not None:
            return OPERATOR
        if not (key := session.exec(select(KeyRow).where(KeyRow.secret_hash == secret_hash)).first()):
            raise ApiError(401, "This key is not valid.", code="invalid_api_key")
        tenant = session.get_one(TenantRow, key.tenant_id)
    if key.revoked_at or (key.expires_at and key.expires_at <= time.time()):
        raise ApiError(401, f"This key has {'been revoked' if key.revoked_at else 'expired'}.", code="invalid_api_key")
    if tenant.deleted_at:
        raise ApiError(401, "This account has been deleted.", code="invalid_api_key")
    if tenant.suspended_at:
        raise ApiError(403, "This account is suspended. Ask the operator.", code="account_suspended")
    return _caller(tenant, key)


def act_for(platform: Platform, tenant: str, method: str, path: str) -> Caller:
    """The operator as a tenant, a suspended one too. The request is recorded before it is carried out."""
    with platform.db.write() as session:
        row = find_tenant(session, tenant)
        session.add(ActionRow(id=new_id("action-"), tenant_id=row.id, method=method, path=path[:1000]))
    return _caller(row, None)


def on_behalf(session: Session, tenant_id: str, key_id: str, job_id: str = "") -> Caller:
    """For work that a tenant has started. It leaves the rate limits to the tenant's own traffic.

    At a cap the work's reconciler stops it. A judge that was refused meanwhile would spoil a step's scores.
    """
    caller = _caller(session.get_one(TenantRow, tenant_id), None)
    return replace(caller, key_id=key_id, job_id=job_id, limits=(), allowance=Allowance())


def _caller(tenant: TenantRow, key: KeyRow | None) -> Caller:
    owners: list[TenantRow | KeyRow] = [tenant, key] if key else [tenant]
    limits = [
        RateLimit(owner.id, unit, per_minute)
        for owner in owners
        for unit, per_minute in [("requests", owner.requests_per_minute), ("tokens", owner.tokens_per_minute)]
        if per_minute
    ]
    return Caller(
        tenant_id=tenant.id,
        key_id=key.id if key else OPERATOR.key_id,
        inference_only=bool(key and key.scope != "full"),
        models=frozenset(key.models) if key and key.models else None,
        base_models=frozenset(tenant.permitted_models) if tenant.permitted_models else None,
        limits=tuple(limits),
        allowance=Allowance.of(tenant, key),
        stores_traffic=tenant.stores_traffic,
    )
