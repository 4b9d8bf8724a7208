"""Sign-ins to the web console. A cookie stands for an API key, and stops working when that key does."""

import hmac
import time

from sqlalchemy import delete, or_
from sqlmodel import col, select

from tunery.accounts.callers import Caller, authenticate
from tunery.accounts.tables import KeyRow, SignInRow, TenantRow
from tunery.core.errors import ApiError
from tunery.core.ids import digest, new_secret
from tunery.core.platform import Platform
from tunery.core.settings import HOUR
from tunery.schemas.sign_ins import SignIn

LIFETIME_SECONDS = 12 * HOUR  # how long a sign-in lasts
MAX_PER_KEY = 100


def begin(platform: Platform, caller: Caller, key_hash: str) -> str:
    """Sign in, and return the cookie's value. Only its hash is stored. Expired and surplus sign-ins are deleted."""
    cookie = new_secret()
    created_at = col(SignInRow.created_at)
    newest_first = select(SignInRow.id).where(SignInRow.key_hash == key_hash).order_by(created_at.desc())
    surplus = newest_first.offset(MAX_PER_KEY - 1)
    with platform.db.write() as session:
        session.exec(
            delete(SignInRow).where(or_(created_at < time.time() - LIFETIME_SECONDS, col(SignInRow.id).in_(surplus)))
        )
        session.add(SignInRow(id=digest(cookie), key_hash=key_hash, tenant_id=caller.tenant_id or None))
    return cookie


def end(platform: Platform, cookie: str) -> None:
    """Sign out. Anyone can make up a cookie, so an unknown cookie is refused before a write transaction begins."""
    with platform.db.read() as session:
        if not session.get(SignInRow, digest(cookie)):
            raise ApiError(401, "You are not signed in.", code="signed_out")
    with platform.db.write() as session:
        session.exec(delete(SignInRow).where(col(SignInRow.id) == digest(cookie)))


def caller_of(platform: Platform, cookie: str) -> Caller:
    with platform.db.read() as session:
        row = session.get(SignInRow, digest(cookie))
    if not row or row.created_at < time.time() - LIFETIME_SECONDS:
        raise ApiError(401, "Your sign-in has ended. Sign in again.", code="signed_out")
    return authenticate(platform, row.key_hash)


def describe(platform: Platform, caller: Caller, cookie: str) -> SignIn:
    with platform.db.read() as session:
        if not (key := session.get(KeyRow, caller.key_id)):
            return SignIn(tenant=None, csrf_token=_csrf_token(cookie))
        tenant = session.get_one(TenantRow, key.tenant_id)
    return SignIn(
        tenant=tenant.name,
        tenant_id=tenant.id,
        key_id=key.id,
        key_name=key.name,
        scope=key.scope,
        csrf_token=_csrf_token(cookie),
    )


def require_csrf_token(cookie: str, token: str) -> None:
    """Raise 403 unless `token` is the cookie's CSRF token.

    Another site can make a browser send the cookie, but can neither read this token nor set a header.
    """
    if not hmac.compare_digest(token.encode(), _csrf_token(cookie).encode()):
        raise ApiError(403, "This page belongs to an earlier sign-in, or to another site. Reload it.", code="csrf")


def _csrf_token(cookie: str) -> str:
    return hmac.new(cookie.encode(), b"csrf", "sha256").hexdigest()
