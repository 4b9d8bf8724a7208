"""Routes for trying, auditing and saving graders, and for trying environments.

Graders and environments can both use a bundle (an uploaded folder of code) and an endpoint (a saved outside address and
its key), so those routes are here too.
"""

from typing import Annotated

from fastapi import Query, UploadFile

from tunery.api.routing import ShortPaging, TheCaller, TheGraderRuns, ThePlatform, new_router
from tunery.api.slow_routes import SLOW_GRADER, slow
from tunery.billing import caps
from tunery.grading import audits, environment_trials
from tunery.grading.judges import endpoints
from tunery.grading.saved import scripts
from tunery.grading.saved import service as saved_graders
from tunery.schemas.audits import Audit, AuditRequest
from tunery.schemas.base import Deleted, Page
from tunery.schemas.environments import Trial, TrialRequest
from tunery.schemas.grader_runs import GraderRun
from tunery.schemas.graders import GraderBody, GraderRunRequest, ShortName
from tunery.schemas.saved import Bundle, Endpoint, EndpointRequest, SavedGrader, Script, ScriptRequest
from tunery.storage import bundles
from tunery.trainer_jobs.review import marks

router = new_router("/v1", "graders")


@router.post("/fine_tuning/alpha/graders/validate", response_model_exclude_none=True, response_model_exclude_unset=True)
@slow(SLOW_GRADER)
def validate_grader(runs: TheGraderRuns, caller: TheCaller, body: GraderBody) -> GraderBody:
    """Check that a grader can be used, and return it unchanged."""
    runs.validate(caller, body.grader)
    return body


@router.post("/fine_tuning/alpha/graders/run")
@slow(SLOW_GRADER)
def run_grader(runs: TheGraderRuns, caller: TheCaller, body: GraderRunRequest) -> GraderRun:
    """Score one answer with a grader."""
    return runs.run(caller, body)


@router.post("/graders/audit")
@slow("Make the grader faster, or leave out the model or some examples.")
def audit_grader(runs: TheGraderRuns, caller: TheCaller, body: AuditRequest) -> Audit:
    """Look for the ways in which a model could get a high score from a grader without giving a right answer."""
    return audits.audit_grader(runs, caller, body, marks.examples_for)


@router.post("/environments/try")
@slow("Make the environment faster, or lower its max_turns.")
def try_environment(runs: TheGraderRuns, caller: TheCaller, body: TrialRequest) -> Trial:
    """Play one episode in an environment, with a model or with scripted tool calls."""
    return environment_trials.try_environment(runs, caller, body)


@router.post("/graders/bundles")
@slow("List fewer packages in requirements.txt.")
def create_bundle(runs: TheGraderRuns, caller: TheCaller, file: UploadFile) -> Bundle:
    """Upload a zip of a grader's folder. The reply comes once the folder's `requirements.txt` is installed."""
    caps.require_paid(caller.allowance)
    bundle = runs.add_bundle(caller.tenant_id, file.file)
    bundles.admit(runs.platform, caller.tenant_id, bundle.id)
    return bundle


@router.post("/graders/read_script")
@slow("Make the file shorter.")
def read_script(runs: TheGraderRuns, body: ScriptRequest) -> Script:
    """Make a Python grader of a file without running it, as the SDK does before it sends one."""
    with runs.scratch.borrow() as folder:
        return scripts.read_script(body.source, folder)


@router.get("/graders")
def list_graders(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[SavedGrader]:
    return saved_graders.list_graders(platform, caller.tenant_id, paging)


@router.put("/graders/{name}")
@slow(SLOW_GRADER)
def save_grader(
    runs: TheGraderRuns,
    caller: TheCaller,
    name: ShortName,
    body: GraderBody,
    expected_version: Annotated[int | None, Query(ge=0, lt=2**31)] = None,
) -> SavedGrader:
    """Save a grader as the next version of this name.

    With `expected_version`, the request is refused with a 409 if the latest version is another. 0 expects a new name.
    """
    grader = runs.validate(caller, body.grader, aliases=False)  # a saved judge goes on following its alias
    return saved_graders.save_grader(runs.platform, caller.tenant_id, name, grader, expected_version)


@router.get("/graders/{name}")
def get_grader(
    platform: ThePlatform, caller: TheCaller, name: str, version: Annotated[int | None, Query(ge=1, lt=2**31)] = None
) -> SavedGrader:
    return saved_graders.get_grader(platform, caller.tenant_id, name, version)


@router.get("/graders/{name}/history")
def get_grader_history(platform: ThePlatform, caller: TheCaller, name: str, paging: ShortPaging) -> Page[SavedGrader]:
    return saved_graders.list_graders(platform, caller.tenant_id, paging, name)


@router.delete("/graders/{name}")
def delete_grader(platform: ThePlatform, caller: TheCaller, name: str, expected_version: int | None = None) -> Deleted:
    """Delete every version of a saved grader. Jobs and evaluations keep their own copies."""
    return saved_graders.delete_grader(platform, caller.tenant_id, name, expected_version)


@router.get("/endpoints")
def list_endpoints(platform: ThePlatform, caller: TheCaller, paging: ShortPaging) -> Page[Endpoint]:
    return endpoints.list_endpoints(platform, caller.tenant_id, paging, hide_queries=not caller.has_scope("train"))


@router.put("/endpoints/{name}")
def set_endpoint(platform: ThePlatform, caller: TheCaller, name: ShortName, body: EndpointRequest) -> Endpoint:
    """Save an outside address under a name, with its key. Saving it again replaces both."""
    return endpoints.set_endpoint(platform, caller.tenant_id, name, body)


@router.delete("/endpoints/{name}")
def delete_endpoint(
    platform: ThePlatform, caller: TheCaller, name: str, expected_revision: str | None = None
) -> Deleted:
    return endpoints.delete_endpoint(platform, caller.tenant_id, name, expected_revision)
