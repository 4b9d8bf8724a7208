"""Resolves the name in a request's `model` to a base model and, perhaps, one of the tenant's adapters."""

from dataclasses import dataclass

from sqlmodel import Session, col, select

from tunery.core import catalog
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.core.scope import owned
from tunery.core.tables import BaseModelRow
from tunery.schemas.base import Page
from tunery.schemas.models import CatalogEntry, Model
from tunery.serving.tables import AdapterRow


@dataclass(frozen=True)
class Target:
    base: CatalogEntry
    adapter: AdapterRow | None
    created_at: float

    @property
    def name(self) -> str:
        return self.adapter.model if self.adapter else self.base.id


def resolve(session: Session, tenant_id: str, name: str) -> Target:
    if base := session.get(BaseModelRow, name):
        return Target(catalog.get(session, base.id), None, base.created_at)
    if adapter := session.exec(owned(AdapterRow, tenant_id).where(AdapterRow.model == name)).first():
        return Target(catalog.get(session, adapter.base_model_id), adapter, adapter.created_at)
    examples = ", ".join(session.exec(select(BaseModelRow.id).order_by(col(BaseModelRow.id)).limit(8)))
    message = f"The model {name!r:.200} does not exist. Use one from GET /v1/models, such as: {examples}."
    raise ApiError(404, message, "model", "model_not_found")


def get_model(platform: Platform, tenant_id: str, name: str) -> Model:
    with platform.db.read() as session:
        return _describe(resolve(session, tenant_id, name))


def list_models(platform: Platform, tenant_id: str) -> Page[Model]:
    """All of them on one page, which is what OpenAI's clients expect of this list."""
    with platform.db.read() as session:
        rows = session.exec(select(BaseModelRow).order_by(col(BaseModelRow.id))).all()
        bases = {row.id: Target(catalog.get(session, row.id), None, row.created_at) for row in rows}
        adapters = session.exec(owned(AdapterRow, tenant_id).order_by(col(AdapterRow.created_at))).all()
    tuned = [Target(bases[adapter.base_model_id].base, adapter, adapter.created_at) for adapter in adapters]
    return Page.of([_describe(target) for target in [*bases.values(), *tuned]])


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
