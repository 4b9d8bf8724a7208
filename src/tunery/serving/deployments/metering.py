"""Bills a deployment's replicas for the time in which they take requests."""

import math

from sqlmodel import Session

from tunery.billing import ledger, tariffs
from tunery.catalog import service as catalog
from tunery.core.tables import AttemptRow
from tunery.serving.deployments.tables import DeploymentRow

BILL_EVERY_SECONDS = 60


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
