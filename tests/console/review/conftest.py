import pytest

from tests.support import tasks
from tunery import Task


@pytest.fixture
def paused(console, tenant):
    """Returns a function that starts a job which pauses after each step, and opens its review screen at step 1."""

    def start(grader=None, task_names=()):
        grader = grader or tasks.python(tasks.LETTERS)
        given = {"data": tasks.rows(2), "grader": grader}
        if task_names:
            given = {"tasks": [Task(name, **given) for name in task_names]}
        job = tenant.sdk.jobs.create(model=tasks.MODEL, seed=1, max_steps=9, review_every=1, **given, **tasks.QUICK)
        job = tenant.sdk.jobs.wait(job, timeout=120)
        console.sign_in(tenant.key)
        console.open(f"jobs/{job.id}/review", job.id)
        return job

    return start
