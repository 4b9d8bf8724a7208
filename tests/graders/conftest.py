import pytest

from tunery.graders.sandbox.local import LocalSandboxes
from tunery.graders.scorers import check_definition, open_scorer
from tunery.graders.types import Answer, Host
from tunery.grading.saved.pinning import from_json


@pytest.fixture
def host(tmp_path):
    return Host(LocalSandboxes(tmp_path), 5, call=None)


@pytest.fixture
def replies(host):
    def run(grader, answers, **item):
        check_definition(grader := from_json(grader))
        with open_scorer(grader, host) as scorer:
            return scorer.score([Answer(each) if isinstance(each, str) else each for each in answers], item)

    return run


@pytest.fixture
def scores(replies):
    def run(grader, answers, **item):
        found = replies(grader, answers, **item)
        assert [reply.error for reply in found if reply.error] == []
        return [reply.value for reply in found]

    return run
