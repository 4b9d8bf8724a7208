"""Which calls a workload may have sent: those of its own graders, environments and models, and no others."""

from tunery.accounts.callers import Caller, on_behalf
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.tables import AttemptRow
from tunery.evaluations.tables import EvaluationRow
from tunery.schemas.calls import Call, ModelCall
from tunery.schemas.evaluations import Contestant, EvaluationSettings
from tunery.schemas.graders import Judge, singles
from tunery.trainer_jobs.jobs import tasks
from tunery.trainer_jobs.jobs.tables import JobRow


def authorise(platform: Platform, attempt: AttemptRow, call: Call) -> Caller:
    """Whom the call is made for, and billed to."""
    with platform.db.read() as session:
        owner: JobRow | EvaluationRow
        named: list[object] = []
        if attempt.kind in ("admit", "train"):
            named += tasks.environments(owner := session.get_one(JobRow, attempt.owner_id))
            named += singles(*tasks.graders(owner)) if attempt.kind == "train" else []
        elif attempt.kind == "evaluate":
            settings = EvaluationSettings(**(owner := session.get_one(EvaluationRow, attempt.owner_id)).settings)
            named += [*singles(*settings.graders), *settings.models, settings.environment]
        models = [(each.model, each.endpoint) for each in named if isinstance(each, Judge | Contestant)]
        if not ((call.model, call.endpoint) in models if isinstance(call, ModelCall) else call.service in named):
            raise ApiError(403, "This attempt may not make that call.")
        return on_behalf(session, owner.tenant_id, owner.key_id, owner.id)
