"""Fixes what a grader refers to, so that it cannot change under the work that uses it.

An operator's pin of an adapter is another matter, and is in `serving.pool_settings`.
"""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter
from sqlmodel import Session

from tunery.accounts.callers import Caller
from tunery.core import destinations
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.environments.hosts import needs_reward
from tunery.graders.python import check_syntax
from tunery.graders.scorers import check_definition
from tunery.grading import bundles, endpoints, saved_graders
from tunery.schemas.environments import AnyEnvironment
from tunery.schemas.graders import AnyGrader, Http, Judge, Multi, Saved, Source, singles
from tunery.serving.models import callable_target, resolve

_graders: TypeAdapter[AnyGrader] = TypeAdapter(AnyGrader)


def stored(grader: AnyGrader) -> dict[str, Any]:
    return grader.model_dump(mode="json", exclude_none=True)


def loaded(definition: dict[str, Any]) -> AnyGrader:
    return _graders.validate_python(definition)


def pin(platform: Platform, caller: Caller, grader: AnyGrader, aliases: bool = True) -> AnyGrader:
    """The grader with saved ones written out, and judges' aliases resolved. It runs none of the tenant's code."""
    with platform.db.read() as session:
        pinned = _pin(platform, session, caller, grader, aliases)
    check_definition(pinned)
    for part in singles(pinned):
        _require_bundle(platform, caller, part, "grader")
    return pinned


def check_environment(
    platform: Platform, caller: Caller, environment: AnyEnvironment | None, graders: Sequence[AnyGrader | None]
) -> None:
    """What can be refused without running it. `graders` are pinned."""
    if isinstance(environment, Source):
        check_syntax(environment, "environment")
        _require_bundle(platform, caller, environment, "environment")
    elif environment:
        pin(platform, caller, environment)
    elif needs_reward(*graders):
        raise ApiError(400, "grader: it takes an environment's reward, so give an environment", "environment")


def _require_bundle(platform: Platform, caller: Caller, part: object, param: str) -> None:
    if isinstance(part, Source) and part.bundle and not bundles.exists(platform, caller.tenant_id, part.bundle):
        raise ApiError(404, f"No bundle has the id {part.bundle}. Upload the folder again.", param, "not_found")


def judge_adapters(session: Session, tenant_id: str, *graders: AnyGrader | None) -> list[str]:
    judges = [part for part in singles(*graders) if isinstance(part, Judge) and not part.endpoint]
    return [adapter.id for judge in judges if (adapter := resolve(session, tenant_id, judge.model).adapter)]


def _pin(platform: Platform, session: Session, caller: Caller, grader: AnyGrader, aliases: bool) -> AnyGrader:
    match grader:
        case Saved():
            definition = saved_graders.find(session, caller.tenant_id, grader.name, grader.version).grader
            return _pin(platform, session, caller, loaded(definition), aliases)
        case Multi():
            parts = {key: _pin(platform, session, caller, part, aliases) for key, part in grader.graders.items()}
            if nested := [key for key, part in parts.items() if isinstance(part, Multi)]:
                raise ApiError(400, f"grader: {nested[0]} is a multi grader, and those cannot be nested", "grader")
            return grader.model_copy(update={"graders": parts})
        case Http() | Judge() if grader.endpoint:
            endpoints.address(platform, session, caller.tenant_id, grader.endpoint)
        case Http():
            destinations.allowed(platform.settings, grader.url or "")
        case Judge():
            target = callable_target(platform, session, caller, grader.model)
            return grader.model_copy(update={"model": target.name}) if aliases else grader
    return grader
