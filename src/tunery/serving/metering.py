"""Bills a deployment's replicas for the time in which they take requests."""

import math

from sqlmodel import Session

from tunery.billing import ledger
from tunery.core import catalog
from tunery.core.tables import AttemptRow
from tunery.serving.tables import DeploymentRow

BILL_EVERY_SECONDS = 60


def bill_replica(session: Session, deployment: DeploymentRow, replica: AttemptRow, closing: bool) -> None:
    """A young replica is billed more often, so that its cost shows at once. Deletion ends the billing."""
    seconds = math.floor(replica.observed_seconds) - replica.billed_seconds
    due = closing or seconds >= min(BILL_EVERY_SECONDS, replica.billed_seconds)
    if deployment.deleted_at or seconds <= 0 or not due:
        return
    charge = ledger.Charge(
        tenant_id=deployment.tenant_id,
        meter="dedicated_seconds",
        source_key=f"{replica.id}:{replica.billed_seconds}",
        quantity=seconds,
        rate=catalog.get(session, deployment.base_model_id).prices.dedicated_seconds,
        model=deployment.model,
        key_id=deployment.key_id,
    )
    ledger.append(session, [charge])
    replica.billed_seconds += seconds
