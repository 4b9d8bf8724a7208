"""Issues, lists and revokes API keys. Only a key's hash is stored."""

import time

from sqlalchemy import or_
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from tunery.accounts.tables import AdminKeyRow, KeyRow
from tunery.core import idempotency
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_id, new_secret
from tunery.core.platform import Platform
from tunery.core.scope import Paging, count, get_owned, owned, read_page
from tunery.schemas.base import Page
from tunery.schemas.keys import Key, KeyRequest, NewKey

MAX_KEYS = 10_000


def ensure_admin_key(platform: Platform) -> str | None:
    """Generate and return the operator's key if there has never been one."""
    with platform.db.write() as session:
        if platform.settings.admin_key or session.exec(select(AdminKeyRow)).first():
            return None
        secret = new_secret()
        session.add(AdminKeyRow(id=digest(secret)))
    return secret


def issue(session: Session, tenant_id: str, request: KeyRequest, key_id: str | None = None) -> NewKey:
    """Add a key in the caller's transaction, without the checks that `create_key` makes."""
    row = KeyRow(id=key_id or new_id("key-"), tenant_id=tenant_id, **request.model_dump())
    session.add(row)
    return _with_new_secret(row)


def create_key(
    platform: Platform, tenant_id: str, request: KeyRequest, idempotency_key: str | None, unique_name: bool = False
) -> NewKey:
    """Create an API key. A repeated request gives that key a new secret, since the first secret is not stored."""
    if request.expires_at is not None and request.expires_at <= time.time():
        raise ApiError(400, "expires_at: must be in the future, in Unix seconds", "expires_at")
    key_id = new_id("key-")
    with platform.db.write() as session:
        if earlier := idempotency.replay(session, KeyRow, tenant_id, idempotency_key, request, key_id):
            if earlier.revoked_at:
                raise ApiError(
                    409, "The API key created with this Idempotency-Key has been revoked. Use a new Idempotency-Key."
                )
            return _with_new_secret(earlier)
        if unique_name and count(session, live_keys(tenant_id).where(KeyRow.name == request.name)):
            raise ApiError(409, f"You already have a live key called {request.name!r}.", "name", "name_taken")
        unrevoked = owned(KeyRow, tenant_id).where(col(KeyRow.revoked_at).is_(None))
        if count(session, unrevoked) >= MAX_KEYS:
            raise ApiError(429, f"You have {MAX_KEYS:,} keys, which is the limit. Revoke one.")
        return issue(session, tenant_id, request, key_id)


def list_keys(
    platform: Platform, tenant_id: str, paging: Paging, scope: str | None = None, live: bool = False
) -> Page[Key]:
    query = live_keys(tenant_id) if live else owned(KeyRow, tenant_id)
    if scope:
        query = query.where(KeyRow.scope == scope)
    return read_page(platform.db, query, KeyRow, tenant_id, paging, _describe)


def set_cap(platform: Platform, tenant_id: str, key_id: str, micros: int | None) -> Key:
    with platform.db.write() as session:
        row = get_owned(session, KeyRow, tenant_id, key_id)
        row.monthly_cap_micros = micros
        return _describe(row)


def revoke_key(platform: Platform, tenant_id: str, key_id: str, unless_last: bool = False) -> Key:
    """Revoke a key. It stays in the list of keys, because the billing ledger refers to it."""
    with platform.db.write() as session:
        row = get_owned(session, KeyRow, tenant_id, key_id)
        full_keys = live_keys(tenant_id).where(KeyRow.scope == "full").limit(2)
        if unless_last and [key.id for key in session.exec(full_keys)] == [key_id]:
            message = f"{row.name!r} is your last live full key, so it was not revoked. Create another first."
            raise ApiError(409, message, code="last_full_key")
        row.revoked_at = row.revoked_at or time.time()
        return _describe(row)


def revoke_team_keys(session: Session, tenant_id: str) -> None:
    """Revoke the tenant's full, train and read keys, and leave its inference keys."""
    for row in session.exec(owned(KeyRow, tenant_id).where(KeyRow.scope != "inference")):
        row.revoked_at = row.revoked_at or time.time()


def live_keys(tenant_id: str) -> SelectOfScalar[KeyRow]:
    """Return a query for the tenant's keys that are neither revoked nor expired."""
    expires_at = col(KeyRow.expires_at)
    unexpired = or_(expires_at.is_(None), expires_at > int(time.time()))
    return owned(KeyRow, tenant_id).where(col(KeyRow.revoked_at).is_(None), unexpired)


def _with_new_secret(row: KeyRow) -> NewKey:
    secret = new_secret()
    row.secret_hash = digest(secret)
    row.ends_with = secret[-4:]
    return NewKey(**_describe(row).model_dump(), api_key=secret)


def _describe(row: KeyRow) -> Key:
    times = {"created_at": int(row.created_at), "revoked_at": int(row.revoked_at) if row.revoked_at else None}
    return Key(**(row.model_dump(include=set(Key.model_fields)) | times))
