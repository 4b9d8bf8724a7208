"""A job's grader workers: when there are more of them, in what order they grade, and how they end."""

import fcntl
import threading
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.support import tasks
from tests.support.server import eventually
from tunery.graders.remote import CALLS_AT_ONCE
from tunery.graders.sandbox.local import LocalSandboxes
from tunery.graders.types import Answer, Host
from tunery.grading.saved.pinning import from_json
from tunery.runner.rollouts.grader_limits import Cores, GradingStoppedError
from tunery.runner.rollouts.grader_workers import GraderWorkers, TaskGrader
from tunery.schemas.base import InvalidInputError
from tunery.schemas.calls import CallReply

SERVICE = {"type": "http", "url": "http://service.test"}
# Notes its process, waits while the row's gate is locked, and then sleeps or computes for as long as the row says.
GRADER = """
import fcntl, os, pathlib, time
print("loaded")
def grade(sample, item):
    if "gate" in item:
        pathlib.Path(f"{item['gate']}-{os.getpid()}").touch()
        with open(item["gate"]) as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
    time.sleep(item.get("sleep", 0))
    end = time.process_time() + item.get("compute", 0)
    while time.process_time() < end:
        pass
    return os.getpid()
"""


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(definition, send=None, **options):
            grader = TaskGrader(from_json(definition))
            host = Host(LocalSandboxes(tmp_path, confined=lambda: False), 120, None)
            options = {"cores": 1, "free_memory": lambda: 2**40} | options
            workers = stack.enter_context(closing(GraderWorkers([grader], host, send, **options)))

            def grade(step=1, answers="a", **item):
                return workers.grade(grader, (list(map(Answer, answers)), item), step)

            return workers, grader, grade

        yield start


class Gate:
    def __init__(self, file, path):
        fcntl.flock(file, fcntl.LOCK_EX)
        self.path = str(path)
        self.open = lambda: fcntl.flock(file, fcntl.LOCK_UN)
        self.waiting = lambda: [int(each.name.split("-")[1]) for each in path.parent.glob("gate-*")]


@pytest.fixture
def gate(tmp_path):
    with (tmp_path / "gate").open("w") as file:
        yield Gate(file, tmp_path / "gate")


def test_a_grader_that_waits_gets_more_workers_than_cores_and_its_load_is_reported_once(start, gate):
    workers, grader, grade = start(tasks.python(GRADER))
    groups = [grade(gate=gate.path) for _ in range(3)]
    eventually(lambda: len(gate.waiting()) == 3)
    gate.open()
    replies = [grader.after_load_output(group.result()[0]) for group in groups]
    assert (workers.count, [reply.output for reply in replies]) == (3, ["loaded\n", "", ""])


@pytest.mark.parametrize(
    ("row", "limit"),
    [({"compute": 0.15}, {}), ({"sleep": 0.15}, {"max_workers": 1})],
    ids=["cores", "max_grader_workers"],
)
def test_no_worker_is_added_past_a_limit(start, row, limit):
    workers, _, grade = start(tasks.python(GRADER), **limit)
    groups = [grade(**row) for _ in range(4)]
    assert len({group.result()[0].value for group in groups}) == workers.count == 1
    assert workers.pop_least_seconds() > 0.25 > workers.pop_least_seconds()  # so running ahead would not speed it up


def test_no_worker_is_added_without_room_for_an_answers_memory(start, gate):
    workers, _, grade = start(tasks.python(GRADER), free_memory=lambda: 2**30)
    groups = [grade(gate=gate.path, sleep=0.15) for _ in range(2)]
    eventually(lambda: workers._is_short_of_memory, 120)
    gate.open()
    assert len({group.result()[0].value for group in groups}) == workers.count == 1
    assert workers.pop_least_seconds() > 0.25


def test_added_workers_end_when_memory_runs_low_and_the_first_grades_their_groups(start, gate):
    free = [2**40]
    workers, _, grade = start(tasks.python(GRADER), free_memory=lambda: free[0])
    first = grade().result()[0].value
    groups = [grade(gate=gate.path) for _ in range(3)]
    eventually(lambda: len(gate.waiting()) == 3)
    free[0] = 2**20
    eventually(lambda: workers.count == 1)
    assert list(filter(psutil.pid_exists, gate.waiting())) == [first]
    gate.open()
    assert [group.result()[0].value for group in groups] == [first] * 3


def test_a_sandbox_that_computes_waits_for_a_core_and_one_that_waits_does_not():
    class Sandbox:
        def __init__(self, cores_used):
            self.cores_used = cores_used

    cores = Cores(1)
    had_turn = threading.Event()

    def compute():
        with cores.turn(Sandbox(1)):
            had_turn.set()

    first = Sandbox(1)
    with cores.turn(first), cores.turn(Sandbox(0.05)):
        threading.Thread(target=compute).start()
        assert not had_turn.wait(0.1)
        first.cores_used = 0.1
        assert had_turn.wait(60)


def test_the_earliest_step_is_graded_first_and_its_calls_carry_its_step(start):
    steps = []
    opened = threading.Event()

    def send(_, step):
        steps.append(step)
        assert opened.wait(60)
        return CallReply(numbers=[step])

    _, _, grade = start(SERVICE, send, max_workers=1)
    groups = [grade(5)]
    eventually(lambda: steps)
    groups += [grade(step) for step in (7, 4, 6)]
    opened.set()
    assert ([group.result()[0].value for group in groups], steps) == ([5, 7, 4, 6], [5, 4, 6, 7])


def test_all_the_workers_share_the_limit_on_calls(start):
    calls = []
    opened = threading.Event()

    def send(call, _):
        calls.append(call)
        assert opened.wait(60)
        return CallReply(numbers=[1])

    _, _, grade = start(SERVICE, send)
    groups = [grade(answers="abc") for _ in range(6)]
    eventually(lambda: len(calls) >= CALLS_AT_ONCE)
    assert not opened.wait(0.2) and len(calls) == CALLS_AT_ONCE
    opened.set()
    assert [reply.value for group in groups for reply in group.result()] == [1] * 18


def test_closing_awaits_no_grader_and_no_judge_and_leaves_no_worker(start, gate):
    called = threading.Event()
    answered = threading.Event()
    workers, _, grade = start(tasks.python(GRADER), max_workers=2)
    judged, _, judge = start(SERVICE, lambda *_: called.set() or answered.wait())
    groups = [*(grade(gate=gate.path) for _ in range(3)), judge()]
    eventually(lambda: len(gate.waiting()) == 2 and called.is_set())
    workers.close()
    judged.close()
    answered.set()
    assert all(isinstance(group.exception(0), GradingStoppedError) for group in groups)
    assert not any(map(psutil.pid_exists, gate.waiting()))
    eventually(lambda: not [thread for thread in threading.enumerate() if thread.name.startswith("grader-")])
    with pytest.raises(GradingStoppedError):
        grade()


def test_a_grader_that_loads_only_once_keeps_its_one_worker(start, gate, tmp_path, caplog):
    source = f"open({str(tmp_path / 'loaded')!r}, 'x').close()\n{GRADER}"
    workers, _, grade = start(tasks.python(source))
    groups = [grade(gate=gate.path) for _ in range(2)]
    eventually(lambda: "no more would start" in caplog.text)
    gate.open()
    assert ([group.result()[0].error for group in groups], workers.count) == ([None, None], 1)
    with pytest.raises(InvalidInputError, match="FileExistsError"):
        start(tasks.python(source))
