"""The route that says whether the server can do its work. It needs no key."""

from fastapi import APIRouter

from tunery.api.routing import ThePlatform
from tunery.billing import ledger
from tunery.operations import room_waits

router = APIRouter(tags=["health"])

LOW_DISK = "The server's disk is nearly full, so uploads are refused and training waits. Deleting still works."
WORK_WAITS = "The server's disk has too little room for a checkpoint or a merged model, so that work waits."


@router.get("/healthz", openapi_extra={"security": []})
def health(platform: ThePlatform, reachable: bool = False) -> dict[str, str]:
    """Answer 503 if the database cannot be read, or if charges cannot be written.

    With `reachable`, only the first is an error. Use that for a load balancer, since a server that cannot bill can
    still list and delete. `status` is `ok`, `low_disk` or `cannot_bill`, and the last two come with a `message`.
    """
    with platform.db.read() as session:
        room_needed = room_waits.most_needed(session)
    if not reachable:
        ledger.require_writable(platform.db)
    if fault := platform.db.write_fault:
        return {"status": "cannot_bill", "message": ledger.refusal(fault).message}
    if platform.disk.is_low:
        return {"status": "low_disk", "message": LOW_DISK}
    return {"status": "low_disk", "message": WORK_WAITS} if room_needed else {"status": "ok"}
