"""What each kind of workload is refused."""

from typing import get_args

import pytest

from tunery.api.workloads import KINDS
from tunery.core.errors import ApiError
from tunery.schemas.attempts import AttemptKind, Result

ONLY_FOR = {
    "next_step": {"train"},
    "store_output": {"train", "merge"},
    "commit_checkpoint": {"train"},
    "record_event": {"train", "learner"},
    "record_rollouts": {"train"},
    "record_answers": {"evaluate"},
    "check_result": {"admit", "train", "merge", "evaluate", "engine", "learner"},
    "pool_access": {"train"},
    "leader_host": {"learner"},
}


def test_every_kind_can_be_started_and_served():
    assert set(KINDS) == set(get_args(AttemptKind))


@pytest.mark.parametrize(
    ("kind", "handler"), [(kind, handler) for handler, kinds in ONLY_FOR.items() for kind in KINDS if kind not in kinds]
)
def test_a_request_that_belongs_to_another_kind_is_forbidden(kind, handler):
    with pytest.raises(ApiError, match="Only a") as refusal:
        getattr(KINDS[kind], handler)()
    assert refusal.value.status == 403


def test_a_replica_may_report_only_a_failure():
    with pytest.raises(ApiError, match="only its failure"):
        KINDS["engine"].check_result(None, None, Result())
