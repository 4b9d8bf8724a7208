"""Resolves the name in a request's `model` to a base model and, perhaps, one of the tenant's adapters."""

from dataclasses import dataclass

from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from tunery.core import catalog
from tunery.core.callers import Caller
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import owned
from tunery.core.tables import BaseModelRow
from tunery.schemas.base import Page
from tunery.schemas.models import CatalogEntry, Model
from tunery.serving.tables import AdapterRow, AliasRow


@dataclass(frozen=True)
class Target:
    base: CatalogEntry
    adapter: AdapterRow | None
    created_at: float

    @property
    def name(self) -> str:
        return self.adapter.model if self.adapter else self.base.id


@dataclass(frozen=True)
class Route:
    main: Target
    canary: Target | None = None
    canary_weight: float = 0.0

    def pick(self, draw: float) -> Target:
        return self.canary if self.canary and draw < self.canary_weight else self.main


def tuned_name(base_model_id: str, tenant_id: str, suffix: str, own_id: str) -> str:
    return f"ft:{base_model_id}:{tenant_id[4:12]}:{suffix.replace(' ', '-')}:{own_id[-12:]}"


def current_aliases(tenant_id: str) -> SelectOfScalar[AliasRow]:
    return owned(AliasRow, tenant_id).where(col(AliasRow.replaced_at).is_(None))


def find_alias(session: Session, tenant_id: str, name: str) -> AliasRow | None:
    return session.exec(current_aliases(tenant_id).where(AliasRow.name == name)).first()


def resolve_route(session: Session, tenant_id: str, name: str) -> Route:
    """An alias comes first, so that a model added to the catalog later cannot take its traffic."""
    if not (alias := find_alias(session, tenant_id, name)):
        return Route(_target(session, tenant_id, name))
    canary = _target(session, tenant_id, alias.canary_model) if alias.canary_model else None
    return Route(_target(session, tenant_id, alias.model), canary, alias.canary_weight)


def resolve(session: Session, tenant_id: str, name: str) -> Target:
    return resolve_route(session, tenant_id, name).main


def _target(session: Session, tenant_id: str, name: str) -> Target:
    if base := session.get(BaseModelRow, name):
        return Target(catalog.get(session, base.id), None, base.created_at)
    if adapter := session.exec(owned(AdapterRow, tenant_id).where(AdapterRow.model == name)).first():
        return Target(catalog.get(session, adapter.base_model_id), adapter, adapter.created_at)
    examples = ", ".join(session.exec(select(BaseModelRow.id).order_by(col(BaseModelRow.id)).limit(8)))
    message = f"The model {name!r:.200} does not exist. Use one from GET /v1/models, such as: {examples}."
    raise ApiError(404, message, "model", "model_not_found")


def require_named(caller: Caller, name: str) -> None:
    """A limited key learns nothing of other models, not even whether they exist."""
    if not caller.may_name(name):
        message = f"The model {name!r:.200} does not exist, or this key may not call it. See GET /v1/models."
        raise ApiError(404, message, "model", "model_not_found")


def get_model(platform: Platform, caller: Caller, name: str) -> Model:
    require_named(caller, name)
    with platform.db.read() as session:
        alias = find_alias(session, caller.tenant_id, name)
        model = _describe_alias(session, alias) if alias else _describe(resolve(session, caller.tenant_id, name))
    caller.require_base(model.base_model)
    return _as_seen_by(caller, model)


def list_models(platform: Platform, caller: Caller) -> Page[Model]:
    """All of them on one page, which is what OpenAI's clients expect of this list."""
    with platform.db.read() as session:
        rows = session.exec(select(BaseModelRow).order_by(col(BaseModelRow.id))).all()
        bases = {row.id: Target(catalog.get(session, row.id), None, row.created_at) for row in rows}
        adapters = session.exec(owned(AdapterRow, caller.tenant_id).order_by(col(AdapterRow.created_at))).all()
        aliases = [_describe_alias(session, alias) for alias in session.exec(current_aliases(caller.tenant_id)).all()]
    tuned = [Target(bases[adapter.base_model_id].base, adapter, adapter.created_at) for adapter in adapters]
    models = [_describe(target) for target in [*bases.values(), *tuned]] + aliases
    return Page.of([_as_seen_by(caller, m) for m in models if caller.may_name(m.id) and caller.may_use(m.base_model)])


def _as_seen_by(caller: Caller, model: Model) -> Model:
    """What a tenant pays is not its customers' business."""
    return model.model_copy(update={"prices": {}}) if caller.inference_only else model


def _describe_alias(session: Session, alias: AliasRow) -> Model:
    own = {"id": alias.name, "owned_by": alias.tenant_id, "created": int(alias.created_at)}
    return _describe(_target(session, alias.tenant_id, alias.model)).model_copy(update=own)


def _describe(target: Target) -> Model:
    return Model(
        id=target.name,
        created=int(target.created_at),
        owned_by=target.adapter.tenant_id if target.adapter else "system",
        base_model=target.base.id,
        context_length=target.base.context_length,
        hardware_profile=target.base.hardware_profile,
        prices=target.base.prices.model_dump(),
    )
