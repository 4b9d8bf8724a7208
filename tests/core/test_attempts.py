import pytest

from tunery.core.attempts import record_heartbeat
from tunery.core.compute.types import Observation
from tunery.core.settings import Settings
from tunery.core.tables import AttemptRow
from tunery.core.workloads.supervision import detect_ending
from tunery.schemas.attempts import Heartbeat

NOW = 10_000
HEALTHY = {"created_at": 1, "launched_at": 2, "heartbeat_at": NOW - 1, "progress_at": NOW - 1}


@pytest.mark.parametrize(
    ("changes", "state", "up_since", "reason", "detail"),
    [
        ({}, "running", 0, None, ""),
        ({"result": {}}, "exited", 0, "finished", ""),
        ({}, "exited", 0, "crashed", ""),
        ({}, "absent", 0, "interrupted", "restarted"),
        ({"heartbeat_at": NOW - 31}, "running", 0, "crashed", "no heartbeat"),
        ({"heartbeat_at": NOW - 3100, "progress_at": 3}, "running", NOW - 5, None, ""),
        ({"progress_at": NOW - 1801}, "running", 0, "crashed", "no progress"),
        ({"launched_at": None, "heartbeat_at": None, "created_at": NOW}, "absent", 0, None, ""),
        ({"launched_at": None, "heartbeat_at": None}, "absent", 0, "crashed", "no heartbeat"),
    ],
)
def test_detect_ending(changes, state, up_since, reason, detail):
    ending = detect_ending(AttemptRow(**{**HEALTHY, **changes}), Observation(state), Settings(), NOW, up_since)
    assert (ending and ending.reason) == reason
    assert not ending or detail in ending.detail


def test_time_that_was_not_observed_is_not_counted():
    attempt = AttemptRow()
    for now in (100, 101, 102, 150, 151, 140, 141):
        record_heartbeat(attempt, Heartbeat(progress=0), now, billable=True)
    assert attempt.observed_seconds == 4
