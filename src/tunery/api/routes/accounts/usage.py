"""What a tenant has used."""

from typing import Annotated

from fastapi import Query, Response

from tunery.api.routing import TheCaller, ThePlatform, new_router
from tunery.billing.usage import as_csv, usage
from tunery.schemas.usage import Usage, UsageFilter

router = new_router("/v1/usage", "usage")


@router.get("")
def get_usage(platform: ThePlatform, caller: TheCaller, wanted: Annotated[UsageFilter, Query()]) -> Usage:
    with platform.db.read() as session:
        return usage(session, caller.tenant_id, wanted)


@router.get("/export")
def export_usage(platform: ThePlatform, caller: TheCaller, wanted: Annotated[UsageFilter, Query()]) -> Response:
    """The same lines as CSV."""
    return Response(b"".join(as_csv(get_usage(platform, caller, wanted).data)), media_type="text/csv")
