"""Tries the graders, environments and schemas of a job that has not been created.

A user is waiting, so this calls no judge, and gives up after `MAX_SECONDS`. The job's first workload
(`tunery.runner.admission`) finds what it had no time for.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import islice

from tunery.accounts.callers import Caller
from tunery.answers.schema_trials import TrialProcess
from tunery.core import slow_work
from tunery.core.errors import ApiError
from tunery.datasets.rows import Row
from tunery.datasets.store import noting_columns
from tunery.environments.backends import open_environment
from tunery.environments.policies import follow_script, require_known_tools, require_playable
from tunery.environments.types import Environment
from tunery.files.tables import FileRow
from tunery.graders import variables
from tunery.graders.audit.run import ROWS, audit
from tunery.graders.scorers import open_scorer, require_template_fields, templates
from tunery.graders.types import Answer, Host, Scorer
from tunery.grading.grader_runs import GraderRuns
from tunery.schemas.audits import AuditRequest
from tunery.schemas.base import InvalidInputError
from tunery.schemas.graders import Http, Judge, Source, singles
from tunery.schemas.tasks import Task

MAX_SECONDS = 10
ROWS_FOR_COLUMNS = 2000  # how many rows are read if only the names of the columns are needed
TRIAL_ANSWER = Answer("42")


@contextmanager
def faults_of(param: str) -> Iterator[None]:
    """Make an error about one grader or environment name the request's field that holds it.

    The code that finds a fault knows only the part at fault, such as a judge's `model`, and a request may have several
    graders, and a `model` of its own. An error that names no part, such as an outage, is left as it is.
    """
    try:
        yield
    except (ApiError, InvalidInputError) as error:
        if error.param and not error.param.startswith(param):
            noun = "grader" if param.endswith("grader") else "environment"
            error.message = re.sub(f"^{noun}: ", f"{param}: ", error.message)
            error.param = param
        raise


def check_tasks(
    runs: GraderRuns, caller: Caller, model: str, tasks: Sequence[Task], files: dict[str, FileRow], timeout: float
) -> None:
    """Raise at a fault in the pinned tasks. `timeout` is a grader's time limit for each answer.

    A grader that fails on made-up answers may still score the model's, so that is raised only if nothing else is wrong.
    """
    failures: list[ApiError] = []
    with slow_work.giving_up_after(MAX_SECONDS), closing(TrialProcess()) as schema_trials:
        for task in tasks:
            schema_trials.require_enforceable(task)
            with runs.host(caller, timeout, model) as host:
                failures += _check_task(runs, task, files, host)
    if failures:
        raise failures[0]


def _check_task(runs: GraderRuns, task: Task, files: dict[str, FileRow], host: Host) -> list[ApiError]:
    """Raise if the task could not start. Otherwise return an error for each grader that fails on every answer."""
    with ExitStack() as stack:
        scorers = {}
        for field, grader in task.graders_by_field.items():
            with faults_of(task.param(field)):
                scorers[field] = stack.enter_context(open_scorer(grader, host))
        with faults_of(task.param("environment")):
            environment = stack.enter_context(open_environment(task.environment, host, task.graders))
        first_rows = {name: _check_rows(runs, files[name], name, task, host, environment) for name in task.files}
        failures = []
        for field, source in [("grader", "training_file"), ("evaluation_grader", task.validation_source)]:
            if field in scorers and _can_be_tried(task, field):
                rows = first_rows[task.param(source)]
                failures.append(_failure_on_every_answer(task, field, scorers[field], rows, host, environment))
        return [failure for failure in failures if failure]


def _check_rows(
    runs: GraderRuns, file: FileRow, name: str, task: Task, host: Host, environment: Environment | None
) -> list[Row]:
    """Check that each of a file's rows has what the task needs, and return the first rows."""
    graders = task.graders if name == task.param(task.validation_source) else [task.grader]
    needs_every_row = environment or task.response_format or variables.row_variables(templates(*graders))
    first_rows: list[Row] = []
    with runs.rows(file, name) as all_rows:
        rows = all_rows if needs_every_row else islice(all_rows, ROWS_FOR_COLUMNS)
        checked = require_known_tools(environment, require_template_fields(rows, name, *graders), name)
        for row in noting_columns(checked, host.columns):
            if task.response_format:
                _require_no_tools(row, name)
            if len(first_rows) < ROWS:
                first_rows.append(row)
    if environment:
        require_playable(environment, first_rows[0], name)
    return first_rows


def _require_no_tools(row: Row, name: str) -> None:
    try:
        row.opening.require_no_tools()
    except InvalidInputError as error:
        raise row.error(name, error.message) from None


def _can_be_tried(task: Task, field: str) -> bool:
    """Say whether made-up answers are a fair and free test of the grader in this field of the task.

    They do not follow a schema. A judge or a service would charge for them, and may be slow or down only for now.
    """
    remote_grader = any(isinstance(part, Judge | Http) for part in singles(task.graders_by_field[field]))
    remote_environment = task.environment and not isinstance(task.environment, Source)
    return not (task.response_format or remote_grader or remote_environment)


def _failure_on_every_answer(
    task: Task, field: str, scorer: Scorer, rows: list[Row], host: Host, environment: Environment | None
) -> ApiError | None:
    """Return an error if the grader in this field of the task fails on one answer, and then on all of an audit's."""
    item = rows[0].item
    run_script = partial(follow_script, environment, host=host) if environment else None
    answer = run_script(item, [], TRIAL_ANSWER) if run_script else TRIAL_ANSWER
    ((reply,),) = scorer.replies([([answer], item)])
    if not reply.error or reply.timed_out:  # a busy server gives this work less of the processor than a job gets
        return None
    # The grader may only need answers of a certain form, which an audit looks for.
    request = AuditRequest(grader=task.graders_by_field[field], environment=task.environment, file=task.training_file)
    if not audit(request, rows, host, slow_work.current().check, run_script=run_script).failed_on_every_answer:
        return None
    param = task.param("environment" if answer.failure else field)
    message = f"{param}: it failed on every answer that was tried. On {rows[0].place}:\n{reply.error}"
    return ApiError(400, message, param, "fails_on_every_answer")
