"""A key that was stored before an upgrade must still match after it, so scopes and request hashes are pinned."""

from hashlib import sha256

import pytest
from sqlmodel import select

from tunery.accounts.tables import KeyRow
from tunery.accounts.webhooks.tables import WebhookRow
from tunery.core import idempotency
from tunery.core.tables import IdempotencyRow
from tunery.evaluations.promotions.tables import PromotionRow
from tunery.evaluations.tables import EvaluationRow
from tunery.files.tables import FileRow
from tunery.schemas.tenants import TenantRequest
from tunery.serving.adapters.tables import AdapterRow, TrainerRow
from tunery.serving.deployments.tables import DeploymentRow
from tunery.trainer_jobs.jobs.tables import JobRow
from tunery.trainer_jobs.trainers.tables import StepRow

SCOPES = {
    "adapters": AdapterRow,
    "deployments": DeploymentRow,
    "evaluations": EvaluationRow,
    "files": FileRow,
    "jobs": JobRow,
    "keys": KeyRow,
    "promotions": PromotionRow,
    "steps": StepRow,
    "trainers": TrainerRow,
    "webhooks": WebhookRow,
}
HASH = sha256(b'{"name":"a"}').hexdigest()


@pytest.mark.parametrize("body_or_hash", [TenantRequest(name="a"), HASH], ids=["body", "hash"])
def test_stored_scopes_and_hashes_never_change(platform, body_or_hash):
    with platform.db.write() as session:
        for name, table in SCOPES.items():
            assert idempotency.replay(session, table, "org-1", "k", body_or_hash, name) is None
        stored = {(row.scope, row.request_hash, row.object_id) for row in session.exec(select(IdempotencyRow))}
    assert stored == {(f"org-1/{name}", HASH, name) for name in SCOPES}
