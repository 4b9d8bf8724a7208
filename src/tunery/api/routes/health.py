"""The route that says whether the server can do its work. It needs no key."""

from fastapi import APIRouter
from sqlalchemy import text

from tunery.api.routing import ThePlatform
from tunery.billing import ledger

router = APIRouter(tags=["health"])

LOW_DISK = "The server's disk is nearly full, so uploads are refused and training waits. Deleting still works."


@router.get("/healthz", openapi_extra={"security": []})
def health(platform: ThePlatform, reachable: bool = False) -> dict[str, str]:
    """Answer 503 if the database cannot be read, or if charges cannot be written.

    With `reachable`, only the first is an error. Use that for a load balancer, since a server that cannot bill can
    still list and delete. `status` is `ok`, `low_disk` or `cannot_bill`, and the last two come with a `message`.
    """
    with platform.db.read() as session:
        session.connection().execute(text("SELECT 1"))
    if not reachable:
        ledger.require_writable(platform.db)
    if fault := platform.db.write_fault:
        return {"status": "cannot_bill", "message": ledger.refusal(fault).message}
    return {"status": "low_disk", "message": LOW_DISK} if platform.disk.is_low else {"status": "ok"}
