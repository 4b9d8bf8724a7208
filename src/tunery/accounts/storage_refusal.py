"""Tells background work whether a tenant's storage quota is used up.

`storage.quotas` keeps the answer on the tenant's row, where it is at most a few seconds old.
"""

from sqlmodel import Session

from tunery.accounts.tables import TenantRow
from tunery.core.errors import ApiError


def quota_error(message: str) -> ApiError:
    """Return the error for a quota that has too little room. Its status is one that no client retries."""
    return ApiError(413, message, code="storage_quota_reached")


def storage_error(session: Session, tenant_id: str) -> ApiError | None:
    """Return the error that says why the tenant may store no more, or None if it has room."""
    message = session.get_one(TenantRow, tenant_id).storage_refusal
    return quota_error(message) if message else None
