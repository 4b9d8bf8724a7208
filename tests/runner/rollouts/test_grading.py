"""Groups go to the grader as soon as they are whole, and come back in the order of their rows."""

from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from tests.support.server import eventually
from tunery.datasets.rows import Row
from tunery.engine.tokens import SamplingParams
from tunery.graders.types import Answer, Reply
from tunery.runner.rollouts.grader_workers import TaskGrader
from tunery.runner.rollouts.grading import GroupSampler, OpenTask, Purpose
from tunery.schemas.tasks import Task


@pytest.mark.parametrize(("keeps_order", "order"), [(False, [1, 0]), (True, [0, 1])])
def test_a_slow_row_holds_up_no_other_unless_the_grader_must_get_them_in_order(keeps_order, order):
    episodes = [Future() for _ in range(4)]
    graded = []

    class Environment:
        def start(self, *_):
            return episodes

    def grade(_, answered, step):
        answers, item = answered
        graded.append(item["at"])
        replies = Future()
        replies.set_result([Reply(step + answer.trainer_state["global_step"]) for answer in answers])
        return replies

    definition = Task(name="a", training_file="file", grader={"type": "length", "max_words": 1})
    task = OpenTask(definition, None, None, TaskGrader(definition.grader), None, Environment())
    sampler = GroupSampler(None, None, False, SimpleNamespace(grade=grade, keeps_order=keeps_order))
    rows = [(task, Row(at, f'{{"at": {at}}}')) for at in range(2)]
    groups = sampler.groups(Purpose(3, "training", {"global_step": 2}), rows, 2, SamplingParams(1))
    with ThreadPoolExecutor(1) as thread:
        collected = thread.submit(list, groups)
        try:
            for episode in episodes[1:]:
                episode.set_result((None, Answer("a")))
            eventually(lambda: keeps_order or graded)
        finally:
            episodes[0].set_result((None, Answer("a")))
    assert graded == order
    assert [(group.row.line, group.replies[0].value) for group in collected.result()] == [(0, 5), (1, 5)]
