"""Pins graders: fixes what a grader refers to, so that it cannot change under the job or evaluation that uses it.

A reference to a saved grader is replaced by a copy of its definition, and a judge's alias (a name that a tenant can
move from model to model) by the model that it points at now. This is unrelated to an operator's pinning of an adapter,
which is in `serving.pools.service`.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter
from sqlmodel import Session

from tunery.accounts.callers import Caller
from tunery.core import destinations
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.environments.backends import needs_reward
from tunery.graders.python import check_syntax
from tunery.graders.scorers import check_definition
from tunery.grading.judges import endpoints
from tunery.grading.saved import bundles
from tunery.grading.saved import service as saved_graders
from tunery.schemas.environments import AnyEnvironment
from tunery.schemas.graders import AnyGrader, Http, Judge, Multi, Saved, Source, singles
from tunery.serving.models import resolve, resolve_for_caller

_grader_parser: TypeAdapter[AnyGrader] = TypeAdapter(AnyGrader)


def to_json(grader: AnyGrader) -> dict[str, Any]:
    """Return a grader as the JSON that is stored for it."""
    return grader.model_dump(mode="json", exclude_none=True)


def from_json(definition: dict[str, Any]) -> AnyGrader:
    """Parse a grader from its stored JSON."""
    return _grader_parser.validate_python(definition)


def pin(platform: Platform, caller: Caller, grader: AnyGrader, aliases: bool = True) -> AnyGrader:
    """Check a grader and return a pinned copy of it, without running any of the tenant's code.

    With `aliases=False` a judge's alias is checked but kept, so that a saved grader goes on following the alias.
    """
    with platform.db.read() as session:
        pinned = _pin(platform, session, caller, grader, aliases)
    check_definition(pinned)
    for part in singles(pinned):
        _require_bundle(platform, caller, part, "grader")
    return pinned


def check_environment(
    platform: Platform, caller: Caller, environment: AnyEnvironment | None, graders: Sequence[AnyGrader | None]
) -> None:
    """Check an environment as far as is possible without running it. `graders` must already be pinned."""
    if isinstance(environment, Source):
        check_syntax(environment, noun="environment")
        _require_bundle(platform, caller, environment, "environment")
    elif environment:
        endpoints.service_address(platform, caller.tenant_id, environment)
    elif needs_reward(*graders):
        raise ApiError(400, "grader: it uses an environment's reward, so give an environment", "environment")


def _require_bundle(platform: Platform, caller: Caller, part: object, param: str) -> None:
    if isinstance(part, Source) and part.bundle and not bundles.exists(platform, caller.tenant_id, part.bundle):
        raise ApiError(404, f"No bundle has the id {part.bundle}. Upload the folder again.", param, "not_found")


def judge_adapters(session: Session, tenant_id: str, *graders: AnyGrader | None) -> list[str]:
    """Return the ids of the tenant's adapters that these graders use as judges."""
    judges = [part for part in singles(*graders) if isinstance(part, Judge) and not part.endpoint]
    return [adapter.id for judge in judges if (adapter := resolve(session, tenant_id, judge.model).adapter)]


def _pin(platform: Platform, session: Session, caller: Caller, grader: AnyGrader, aliases: bool) -> AnyGrader:
    match grader:
        case Saved():
            definition = saved_graders.find(session, caller.tenant_id, grader.name, grader.version).grader
            return _pin(platform, session, caller, from_json(definition), aliases)
        case Multi():
            parts = {key: _pin(platform, session, caller, part, aliases) for key, part in grader.graders.items()}
            if nested := [key for key, part in parts.items() if isinstance(part, Multi)]:
                raise ApiError(400, f"grader: {nested[0]} is a multi grader, which cannot be part of another", "grader")
            return grader.model_copy(update={"graders": parts})
        case Http() | Judge() if grader.endpoint:  # this case and the next only check the destination
            endpoints.address(platform, session, caller.tenant_id, grader.endpoint)
        case Http():
            destinations.allowed(platform.settings, grader.url or "")
        case Judge():
            target = resolve_for_caller(platform, session, caller, grader.model)
            return grader.model_copy(update={"model": target.name}) if aliases else grader
    return grader
