import pytest

from tests.support.compute_contract import ComputeContract
from tests.support.processes import children_running, has_ended
from tests.support.server import eventually
from tunery.core.compute.local import LocalCompute
from tunery.core.compute.types import Workload
from tunery.schemas.models import HARDWARE_PROFILES

WITH_CHILD = "import subprocess, time; subprocess.Popen(['sleep', '60']); time.sleep(60)"


@pytest.fixture
def connect(tmp_path):
    """Each call stands for a freshly started server."""
    yield lambda: LocalCompute(tmp_path)
    LocalCompute(tmp_path).close()


class TestLocal(ComputeContract):
    pass


def workload(code, **environment):
    return Workload("train-1", ["-c", code], environment, HARDWARE_PROFILES["cpu"])


def ended(compute):
    eventually(lambda: compute.observe("train-1").state == "exited")
    return compute.observe("train-1").detail


def processes():
    return [process for leader in children_running("workload=train-1") for process in [leader, *leader.children()]]


def test_an_adopted_workload_is_stopped_with_all_that_it_started(connect):
    first, second = connect(), connect()
    assert first.observe("train-1").state == "absent"
    first.start(workload(WITH_CHILD))
    eventually(lambda: len(processes()) == 2)
    second.start(workload(WITH_CHILD))
    running = processes()
    assert (second.observe("train-1").state, len(running)) == ("running", 2)
    second.stop("train-1")
    second.stop("train-1")
    eventually(lambda: all(has_ended(each.pid) for each in running), 5)
    assert second.observe("train-1").state == "absent"


def test_what_a_killed_workload_started_is_stopped_too(connect):
    compute = connect()
    compute.start(workload(WITH_CHILD))
    leader, child = eventually(lambda: len(found := processes()) == 2 and found)
    leader.kill()
    assert "signal 9" in ended(compute)
    compute.stop("train-1")
    eventually(lambda: has_ended(child.pid), 5)
