"""`Idempotency-Key`: a repeated create returns what the first one made."""

import time

from sqlalchemy import delete
from sqlmodel import Session, col

from tunery.core.errors import ApiError
from tunery.core.settings import DAY
from tunery.core.tables import IdempotencyRow


def earlier_id(session: Session, scope: str, key: str | None, request_hash: str, new_id: str) -> str | None:
    """The id made under this key in the last day. If there is none, the key now stands for `new_id`.

    Call it in the transaction that creates the object, so that the two stand or fall together.
    """
    if not key:
        return None
    session.exec(delete(IdempotencyRow).where(col(IdempotencyRow.created_at) < time.time() - DAY))
    earlier = session.get(IdempotencyRow, (scope, key))
    if earlier is None:
        session.add(IdempotencyRow(scope=scope, key=key, request_hash=request_hash, object_id=new_id))
        return None
    if earlier.request_hash != request_hash:
        message = "This Idempotency-Key was used for a different request. Use a new key for each new request."
        raise ApiError(409, message, code="idempotency_key_reused")
    return earlier.object_id
