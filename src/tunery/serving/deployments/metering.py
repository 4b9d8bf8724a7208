"""Bills a deployment's replicas for the time in which they take requests, and says when they may not run."""

import math

from sqlmodel import Session

from tunery.accounts.tables import TenantRow
from tunery.billing import caps, ledger, tariffs
from tunery.catalog import service as catalog
from tunery.core.errors import ApiError
from tunery.core.tables import AttemptRow
from tunery.serving.deployments.tables import DeploymentRow

BILL_EVERY_SECONDS = 60


def refusal_to_run(session: Session, tenant_id: str, key_id: str, base_model_id: str) -> ApiError | None:
    """Return why a deployment of this base model, which spends under this key, may have no replicas, or None.

    Its replicas are then stopped, so that the tenant does not pay for what it cannot call.
    """
    tenant = session.get_one(TenantRow, tenant_id)
    base_model = catalog.name_of(base_model_id)
    if tenant.suspended_at:
        return ApiError(403, "This account is suspended. Ask the operator.", code="account_suspended")
    if tenant.permitted_models and base_model not in tenant.permitted_models:
        return ApiError(403, f"This account may not use {base_model}. Ask the operator.", code="model_not_permitted")
    return caps.spending_error(session, tenant_id, key_id)


def bill_replica(session: Session, deployment: DeploymentRow, replica: AttemptRow, closing: bool) -> None:
    """Bill the replica's unbilled time once enough has built up, or at once if this is the `closing` bill.

    A new replica is billed more often, so that its cost shows at once. A deleted deployment is not billed.
    """
    end = math.floor(replica.observed_seconds)
    seconds = end - replica.billed_seconds
    due = closing or seconds >= min(BILL_EVERY_SECONDS, replica.billed_seconds)
    if deployment.deleted_at or seconds <= 0 or not due:
        return
    tariff = tariffs.for_model(session, catalog.get(session, deployment.base_model_id))
    spans = tariff.split_by_rate("dedicated_seconds", replica.billed_seconds, end)
    charges = [
        ledger.Charge(
            deployment.tenant_id,
            "dedicated_seconds",
            f"{replica.id}:{start}",
            length,
            rate,
            deployment.model,
            deployment.key_id,
        )
        for start, length, rate in spans
    ]
    ledger.append(session, charges)
    replica.billed_seconds = end
