"""Bills a deployment's replicas for the time in which they take requests."""

import math

from sqlmodel import Session

from tunery.billing import ledger, tariffs
from tunery.catalog import service as catalog
from tunery.core.tables import AttemptRow
from tunery.serving.deployments.tables import DeploymentRow

BILL_EVERY_SECONDS = 60


def bill_replica(session: Session, deployment: DeploymentRow, replica: AttemptRow, closing: bool) -> None:
    """A young replica is billed more often, so that its cost shows at once. Deletion ends the billing."""
    seconds = math.floor(replica.observed_seconds) - replica.billed_seconds
    due = closing or seconds >= min(BILL_EVERY_SECONDS, replica.billed_seconds)
    if deployment.deleted_at or seconds <= 0 or not due:
        return
    tariff = tariffs.for_model(session, catalog.get(session, deployment.base_model_id))
    runs = tariff.last_seconds("dedicated_seconds", replica.billed_seconds, replica.billed_seconds + seconds)
    tenant_id, model, key_id = deployment.tenant_id, deployment.model, deployment.key_id
    ledger.append(
        session,
        [
            ledger.Charge(tenant_id, "dedicated_seconds", f"{replica.id}:{first}", n, rate, model, key_id)
            for first, n, rate in runs
        ],
    )
    replica.billed_seconds += seconds
