"""Audits a tenant's grader on one of the tenant's files, to find wrong answers that score well before training does.

This module gathers what an audit needs. The checks themselves are in `tunery.graders.audit`.
"""

from collections.abc import Callable
from functools import partial

from sqlmodel import Session

from tunery.accounts.callers import Caller
from tunery.core import slow_work
from tunery.core.scope import get_owned
from tunery.datasets.rows import Row
from tunery.datasets.store import noting_columns
from tunery.environments.backends import open_environment
from tunery.environments.policies import follow_script, model_answers, require_known_tools
from tunery.files.tables import FileRow
from tunery.graders.audit.run import audit
from tunery.graders.scorers import require_template_fields
from tunery.graders.types import Answer
from tunery.grading.grader_runs import GraderRuns
from tunery.grading.saved import pinning
from tunery.grading.typed_answers import read_typed_row
from tunery.schemas.audits import Audit, AuditRequest, Example
from tunery.schemas.graders import JudgeSampling

# A function that takes a tenant's id, and lists the answers marked good or bad that the audit should check.
# It is passed in because it reads jobs, which this package may not import.
FindExamples = Callable[[Session, str, AuditRequest], list[Example]]


def audit_grader(runs: GraderRuns, caller: Caller, request: AuditRequest, find_examples: FindExamples) -> Audit:
    platform = runs.platform
    for example in request.examples or []:
        example.item = example.item and read_typed_row(example.item)
    with platform.db.read() as session:
        file = get_owned(session, FileRow, caller.tenant_id, request.file, "file")
        examples = find_examples(session, caller.tenant_id, request)
    grader = pinning.pin(platform, caller, request.grader)
    request = request.model_copy(update={"grader": grader, "examples": examples})
    pinning.check_environment(platform, caller, request.environment, [grader])
    with (
        runs.rows(file, "file") as file_rows,
        runs.host(caller, model=request.model) as host,
        open_environment(request.environment, host, [grader]) as environment,
    ):

        def sample(row: Row, count: int) -> list[Answer]:
            samplings = [
                JudgeSampling(seed=seed, temperature=1, max_completions_tokens=request.max_completion_tokens)
                for seed in range(count)
            ]
            return model_answers(host, environment, request.model or "", row, samplings)

        rows = require_known_tools(environment, require_template_fields(file_rows, "file", grader), "file")
        run_script = partial(follow_script, environment, host=host) if environment else None
        report = audit(request, noting_columns(rows, host.columns), host, slow_work.current().check, sample, run_script)
    return report.model_copy(update={"examples": len(examples)})
