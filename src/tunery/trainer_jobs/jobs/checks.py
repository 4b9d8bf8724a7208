"""Tries the graders, environments and schemas of a job that has not been created.

A job's first workload (`tunery.runner.admission`) makes most of these checks too, but only once the job exists.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial

from pydantic_core import to_json

from tunery.accounts.callers import Caller
from tunery.answers.schema_trials import TrialProcess, cannot_enforce
from tunery.core import slow_work
from tunery.core.errors import ApiError
from tunery.datasets.rows import Row
from tunery.datasets.store import noting_columns
from tunery.environments.backends import open_environment
from tunery.environments.policies import follow_script, require_known_tools
from tunery.environments.types import Environment
from tunery.files.tables import FileRow
from tunery.graders.audit.run import ROWS, audit
from tunery.graders.scorers import open_scorer, require_template_fields
from tunery.graders.types import Answer, Host
from tunery.grading.grader_runs import GraderRuns
from tunery.grading.saved.pinning import faults_of
from tunery.schemas.audits import AuditRequest
from tunery.schemas.base import InvalidInputError
from tunery.schemas.graders import AnyGrader
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.jobs import JobRequest
from tunery.schemas.tasks import Task
from tunery.trainer_jobs.jobs import tasks

# A grader that scores these two is not tried further. There are two because a judge that ranks needs a group.
TRIAL_ANSWERS = ("42", "I do not know.")


def check_tasks(runs: GraderRuns, caller: Caller, request: JobRequest) -> None:
    """Raise at the first fault in the request's tasks. The error's `param` names the task and its field."""
    with runs.platform.db.read() as session:
        files = {name: file for name, (file, _) in tasks.files(session, caller.tenant_id, request).items()}
    timeout = Hyperparameters(**request.given_hyperparameters).grader_timeout_seconds
    for task in tasks.pinned(runs.platform, caller, request):
        _check_schema(task)
        with runs.host(caller, timeout, request.model) as host, _open_environment(task, host) as environment:
            rows = {name: _check_rows(runs, files[name], name, task, host, environment) for name in task.files}
            _try_grader(task, "grader", rows[task.param("training_file")], host, environment)
            if task.evaluation_grader:
                _try_grader(task, "evaluation_grader", rows[task.param(task.validation_source)], host, environment)


def _check_schema(task: Task) -> None:
    if not task.response_format:
        return
    with closing(TrialProcess()) as process:
        trial, _ = process.try_schema(to_json(task.response_format.enforced_schema))
    if trial.refusal:
        param = task.param("response_format")
        raise InvalidInputError(cannot_enforce(param, trial.refusal), param)


@contextmanager
def _open_environment(task: Task, host: Host) -> Iterator[Environment | None]:
    with ExitStack() as stack:
        with faults_of(task.param("environment")):
            environment = stack.enter_context(open_environment(task.environment, host, task.graders))
        yield environment


def _check_rows(
    runs: GraderRuns, file: FileRow, name: str, task: Task, host: Host, environment: Environment | None
) -> list[Row]:
    """Check that each of a file's rows has what the task needs, and return the first rows."""
    graders = task.graders if name == task.param(task.validation_source) else [task.grader]
    first_rows: list[Row] = []
    with runs.rows(file, name) as rows:
        checked = require_known_tools(environment, require_template_fields(rows, name, *graders), name)
        for row in noting_columns(checked, host.columns):
            if task.response_format:
                _require_no_tools(row, name)
            if len(first_rows) < ROWS:
                first_rows.append(row)
    return first_rows


def _require_no_tools(row: Row, name: str) -> None:
    try:
        row.opening.require_no_tools()
    except InvalidInputError as error:
        raise row.error(name, error.message) from None


def _try_grader(task: Task, field: str, rows: list[Row], host: Host, environment: Environment | None) -> None:
    """Raise if the grader in this field of the task does not load, or if it fails on every answer of an audit."""
    grader: AnyGrader = getattr(task, field)
    item = rows[0].item
    run_script = partial(follow_script, environment, host=host) if environment else None
    answers = [run_script(item, [], Answer(text)) if run_script else Answer(text) for text in TRIAL_ANSWERS]
    with faults_of(task.param(field)), open_scorer(grader, host) as scorer:
        (replies,) = scorer.replies([(answers, item)])
    if not all(reply.error for reply in replies):
        return
    # The grader may only need answers of a certain form, which an audit looks for.
    request = AuditRequest(grader=grader, environment=task.environment, file=task.training_file)
    if audit(request, rows, host, slow_work.current().check, run_script=run_script).failed_on_every_answer:
        param = task.param("environment" if answers[0].failure else field)
        message = f"{param}: it failed on every answer that was tried. On {rows[0].place}:\n{replies[0].error}"
        raise ApiError(400, message, param, "fails_on_every_answer")
