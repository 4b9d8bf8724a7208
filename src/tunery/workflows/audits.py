"""Audits a tenant's grader on one of its files."""

from tunery.core.callers import Caller
from tunery.core.scope import get_owned
from tunery.datasets.rows import read_rows
from tunery.graders.audit.run import audit
from tunery.graders.scorers import with_fields
from tunery.schemas.audits import Audit, AuditRequest
from tunery.serving.models import callable_target
from tunery.trainer_jobs import pinning
from tunery.trainer_jobs.tables import FileRow
from tunery.workflows.grader_runs import Deadline, GraderRuns


def audit_grader(runs: GraderRuns, caller: Caller, request: AuditRequest) -> Audit:
    platform, deadline = runs.platform, Deadline("Make the grader faster, or leave out the model or some examples.")
    with platform.db.read() as session:
        file = get_owned(session, FileRow, caller.tenant_id, request.file, "file")
        if request.model:
            callable_target(platform, session, caller, request.model)
    request = request.model_copy(update={"grader": pinning.pin(platform, caller, request.grader)})
    with runs.host(caller, request.grader) as host:
        rows = read_rows(runs.download(file.blob_key, host.folder / "file"), "file", file.dataset)
        return audit(request, with_fields(rows, "file", request.grader), host, deadline.check)
