"""Routes that report what a tenant has used, and what that cost."""

from typing import Annotated

from fastapi import Query, Response

from tunery.api.routing import TheCaller, ThePlatform, new_router
from tunery.billing.usage import export, report
from tunery.schemas.usage import Usage, UsageExport, UsageFilter

router = new_router("/v1/usage", "usage")

Filters = Annotated[UsageFilter, Query()]


@router.get("")
def get_usage(platform: ThePlatform, caller: TheCaller, filters: Filters) -> Usage:
    """Report usage and its cost, with a line for each model and meter."""
    return report(platform, caller.tenant_id, filters)


@router.get("/export")
def export_usage(platform: ThePlatform, caller: TheCaller, request: Annotated[UsageExport, Query()]) -> Response:
    """Download the usage report as CSV."""
    return Response(b"".join(export(platform, caller.tenant_id, request)), media_type="text/csv")
