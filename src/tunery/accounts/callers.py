"""Authenticates an API key, and describes who is calling and what they may do as a `Caller`."""

import hmac
import time
from dataclasses import dataclass, replace
from typing import Any

from pydantic import SecretStr
from sqlmodel import Session, select

from tunery.accounts.tables import ActionRow, AdminKeyRow, KeyRow, TenantRow
from tunery.accounts.tenants import find_tenant
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id
from tunery.core.platform import Platform
from tunery.schemas.actors import Actor

# The limit on a tenant's calls to all routes but inference. A higher limit on inference raises this one to match, since
# a tenant may send feedback on each answer.
API_CALLS_PER_MINUTE = 6000
# The scopes of the keys that a tenant's own team holds. Each may do all that those before it may.
TEAM_SCOPES = ("read", "train", "full")


@dataclass(frozen=True)
class RateLimit:
    owner_id: str  # a tenant's id or a key's
    unit: str  # requests, tokens, API calls or model lookups
    per_minute: int


@dataclass(frozen=True)
class Cap:
    """A monthly spending limit, in millionths of a dollar."""

    key_id: str  # empty for the whole tenant
    micros: int
    set_by_operator: bool = False  # whether the operator set the cap, so that the tenant cannot raise it
    train_key_name: str | None = None  # set if a train key is the one that spends, since it cannot raise a cap


@dataclass(frozen=True)
class Allowance:
    """The limits on a caller's spending."""

    caps: tuple[Cap, ...] = ()
    stops_at: float | None = None  # when spending stops for lack of payment

    @classmethod
    def of(cls, tenant: TenantRow, key: KeyRow | None) -> "Allowance":
        """Return the limits on a request that the tenant makes with this key, or with no key."""
        limits = [("", tenant.monthly_cap_micros, True), ("", tenant.own_cap_micros, False)]
        if key:
            limits.append((key.id, key.monthly_cap_micros, False))
        train_key_name = key.name if key and key.scope == "train" else None
        caps = tuple(
            Cap(key_id, micros, set_by_operator, train_key_name)
            for key_id, micros, set_by_operator in limits
            if micros is not None
        )
        return cls(caps, None if tenant.payment_exempt else tenant.payment_stops_at)


@dataclass(frozen=True)
class JobStep:
    """The step that a job which works ahead makes a call for. If the step is not kept, the call is refunded."""

    attempt_id: str
    number: int


@dataclass(frozen=True)
class Caller:
    """The tenant and the key behind a request, with their permissions and limits."""

    tenant_id: str
    key_id: str
    scope: str = "full"
    models: frozenset[str] | None = None  # the model names that the key may call; None allows all
    base_models: frozenset[str] | None = None  # the base models that the tenant may use; None allows all
    limits: tuple[RateLimit, ...] = ()  # on inference
    api_limits: tuple[RateLimit, ...] = ()  # on all other routes
    expires_at: float | None = None  # when the key stops working
    job_id: str = ""  # the job or evaluation that the usage is billed under
    job_step: JobStep | None = None
    allowance: Allowance = Allowance()
    stores_traffic: bool = False  # whether the tenant has its inference requests stored, and has room for them
    via: str | None = None  # what is acting in the key's name, such as a schedule; see `Actor`

    @property
    def inference_only(self) -> bool:
        return self.scope not in TEAM_SCOPES

    def has_scope(self, scope: str) -> bool:
        """Return whether the key has this one of `TEAM_SCOPES`, or a wider one."""
        return self.scope in TEAM_SCOPES[TEAM_SCOPES.index(scope) :]

    def require_scope(self, scope: str, action: str = "This") -> None:
        """Raise 403 unless the key has this scope or a wider one. `action` is the subject of the error's sentence."""
        if not self.has_scope(scope):
            needed = " or ".join(f'"{each}"' for each in TEAM_SCOPES[TEAM_SCOPES.index(scope) :])
            message = f'{action} needs a key with the scope {needed}. This key has the scope "{self.scope}".'
            raise ApiError(403, message, code="insufficient_scope")

    def require_unexpired(self) -> None:
        if self.expires_at and self.expires_at <= time.time():
            raise ApiError(401, "This key has expired.", code="invalid_api_key")

    def may_call_model(self, model: str) -> bool:
        return self.models is None or model in self.models

    def may_use_base_model(self, base_model: str) -> bool:
        return self.base_models is None or base_model in self.base_models

    def require_base_model(self, base_model: str) -> None:
        """Raise 403 unless the operator permits the tenant to use this base model."""
        if not self.may_use_base_model(base_model):
            raise ApiError(
                403, f"This account may not use {base_model}. Ask the operator.", "model", "model_not_permitted"
            )


OPERATOR = Caller(tenant_id="", key_id="operator")


def matches_configured_key(key: SecretStr | None, secret_hash: str) -> bool:
    """Return whether `secret_hash` is the hash of `key`, a key from the settings. An unset key matches nothing."""
    return key is not None and hmac.compare_digest(digest(key.get_secret_value()), secret_hash)


def authenticate(platform: Platform, secret_hash: str) -> Caller:
    """Return the caller whose key has this hash. Raise 401 for an unusable key, or 403 for a suspended tenant."""
    admin_key = platform.settings.admin_key
    if matches_configured_key(admin_key, secret_hash):
        return OPERATOR
    with platform.db.read() as session:
        # Setting TUNERY_ADMIN_KEY retires the generated key, which is how a lost or leaked key is replaced.
        if not admin_key and session.get(AdminKeyRow, secret_hash) is not None:
            return OPERATOR
        key = session.exec(select(KeyRow).where(KeyRow.secret_hash == secret_hash)).first()
        if not key:
            raise ApiError(401, "This key is not valid.", code="invalid_api_key")
        tenant = session.get_one(TenantRow, key.tenant_id)
    if key.revoked_at:
        raise ApiError(401, "This key has been revoked.", code="invalid_api_key")
    caller = _caller(tenant, key)
    caller.require_unexpired()
    if tenant.deleted_at:
        raise ApiError(401, "This account has been deleted.", code="invalid_api_key")
    if tenant.suspended_at:
        raise ApiError(403, "This account is suspended. Ask the operator.", code="account_suspended")
    return caller


def act_for(platform: Platform, tenant: str, method: str, path: str) -> Caller:
    """Return a caller with which the operator acts as a tenant, even a suspended one. Record the request first."""
    with platform.db.write() as session:
        row = find_tenant(session, tenant)
        session.add(ActionRow(id=new_id("action-"), tenant_id=row.id, method=method, path=path[:1000]))
    return _caller(row, None)


def on_behalf(session: Session, tenant_id: str, key_id: str, job_id: str = "", via: str | None = None) -> Caller:
    """Return the caller for requests that a tenant's background work makes, such as a job's calls to a judge model.

    The caller has no rate limits, so the work does not use up those of the tenant's own traffic. It has no spending
    caps either: the work's reconciler stops the work at a cap, and a judge refused before that would spoil a step's
    scores.
    """
    caller = _caller(session.get_one(TenantRow, tenant_id), None)
    return replace(caller, key_id=key_id, job_id=job_id, limits=(), allowance=Allowance(), via=via)


def actor_of(session: Session, caller: Caller) -> dict[str, Any]:
    """Return the caller as an `Actor` to store. It is a copy, so it needs no query to show, and outlives the key."""
    key = session.get(KeyRow, caller.key_id)
    actor = Actor(key_id=caller.key_id, key_name=key and key.name, key_ends_with=key and key.ends_with, via=caller.via)
    return actor.model_dump()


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
        scope=key.scope if key else "full",
        models=frozenset(key.models) if key and key.models else None,
        base_models=frozenset(tenant.permitted_models) if tenant.permitted_models else None,
        limits=tuple(limits),
        api_limits=_api_limits(tenant, key) if key else (),
        expires_at=key.expires_at if key else None,
        allowance=Allowance.of(tenant, key),
        stores_traffic=tenant.stores_traffic and not tenant.storage_refusal,
    )


def _api_limits(tenant: TenantRow, key: KeyRow) -> tuple[RateLimit, ...]:
    """Return the limits on a key's calls to routes other than inference.

    Inference keys can only look models up. They have an allowance apart from the tenant's own, so that its customers
    cannot lock it out, and no one of them can use more than a tenth. Read keys share another, and train keys a
    third, so a full key can always revoke one that has run away.
    """
    per_minute = max(API_CALLS_PER_MINUTE, tenant.requests_per_minute)
    if key.scope == "full":
        return (RateLimit(tenant.id, "API calls", per_minute),)
    if key.scope in TEAM_SCOPES:
        return (RateLimit(tenant.id, f"API calls by {key.scope} keys", per_minute),)
    return RateLimit(tenant.id, "model lookups", per_minute), RateLimit(key.id, "model lookups", per_minute // 10)
