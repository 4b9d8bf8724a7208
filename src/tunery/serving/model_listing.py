"""Lists and describes the models that a caller may name, and says which of them this installation cannot run.

A tenant can have thousands of models on a few base models. So the rows are read together, and whatever depends only on
a base model is worked out once for a listing.
"""

from collections.abc import Callable
from functools import cache

from sqlmodel import Session, col

from tunery.accounts.callers import Caller
from tunery.catalog import capacity
from tunery.catalog import service as catalog
from tunery.catalog.ranks import require_rank
from tunery.catalog.shipped import is_unpinned
from tunery.core.errors import ApiError
from tunery.core.platform import Platform
from tunery.memory.budget import DoesNotFitError
from tunery.schemas.base import Page
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.schemas.models import Model, Precision
from tunery.serving.aliases.tables import AliasRow
from tunery.serving.models import Target, current_aliases, find_alias, require_named, resolve_all, resolve_route


def get_model(platform: Platform, caller: Caller, name: str) -> Model:
    require_named(caller, name)
    with platform.db.read() as session:
        route = resolve_route(session, caller.tenant_id, name)
        caller.require_base_model(route.main.base.id)
        alias = find_alias(session, caller.tenant_id, name)
        return _Describer(platform, session, caller).describe(route.main, alias, route.canary)


def list_models(platform: Platform, caller: Caller) -> Page[Model]:
    """List the models that the caller may use, all on one page, which is what OpenAI's clients expect."""
    query = current_aliases(caller.tenant_id).order_by(col(AliasRow.name))
    if caller.models is not None:
        query = query.where(col(AliasRow.name).in_(caller.models))
    with platform.db.read() as session:
        aliases = session.exec(query).all()
        aliased = {name for alias in aliases for name in (alias.model, alias.canary_model) if name}
        targets = resolve_all(session, caller.tenant_id, None if caller.models is None else caller.models | aliased)
        describe = _Describer(platform, session, caller).describe
        models = [
            describe(target)
            for name, target in targets.items()
            if caller.may_call_model(name) and not target.only_by_alias
        ]
        models += [
            describe(targets[alias.model], alias, targets.get(alias.canary_model or ""))
            for alias in aliases
            if alias.model in targets
        ]
    return Page.of([model for model in models if caller.may_use_base_model(model.base_model)])


class _Describer:
    """Describes models to one caller, within one transaction."""

    def __init__(self, platform: Platform, session: Session, caller: Caller) -> None:
        self._platform = platform
        self._session = session
        self._caller = caller
        self._entry = cache(lambda base_model_id: catalog.get(session, base_model_id))
        self._serving = cache(self._how_served)
        self._cannot_serve = cache(lambda *arguments: _refusal(self._require_servable, *arguments))
        self._cannot_train = cache(lambda *arguments: _refusal(self._require_trainable, *arguments))

    def describe(self, target: Target, alias: AliasRow | None = None, canary: Target | None = None) -> Model:
        """Describe a model under its own name, or under that of an alias which points at it."""
        deployment = target.deployment
        owner = alias or deployment or target.adapter
        refusals = (
            self._cannot_serve(each.base_model_id, not each.answering.deployment, each.rank)
            for each in (target, canary)
            if each
        )
        context_length, quantisation = self._serving(
            target.base_model_id,
            deployment and deployment.precision,
            not deployment,
            bool(deployment and deployment.adapter_id),
        )
        return Model(
            id=alias.name if alias else target.name,
            created=int(alias.created_at if alias else target.created_at),
            owned_by=owner.tenant_id if owner else "system",
            base_model=target.base.id,
            context_length=context_length,
            quantisation=quantisation,
            hardware_profile=target.base.hardware_profile,
            # An inference key's holder is a tenant's customer, and must not learn what the tenant pays.
            prices={} if self._caller.inference_only else target.answering.rates,
            tools=target.base.takes_tools or is_unpinned(target.base),  # every listed family has tools
            thinking=target.uses_reasoning,
            cannot_serve=next(filter(None, refusals), None),
            cannot_train=self._cannot_train(target.base_model_id, target.rank),
            max_lora_rank=self._platform.settings.max_lora_rank,
        )

    def _how_served(
        self, base_model_id: str, precision: Precision | None, shared: bool, merged: bool
    ) -> tuple[int, str | None]:
        """Return a replica's context, and the method by which its weights are quantised."""
        settings = self._platform.settings
        entry = self._entry(base_model_id)
        served = entry.merged(precision) if merged else entry.in_precision(precision)
        quantisation = capacity.served_quantisation(settings, served, shared)
        return capacity.served_context(settings, served, shared), quantisation.method if quantisation else None

    def _require_servable(self, base_model_id: str, shared: bool, rank: int) -> None:
        """Raise what the gateway would for any request to the model."""
        entry = self._entry(base_model_id)
        catalog.require_hardware(self._platform, entry)
        if shared:
            require_rank(self._platform.settings, rank, "model")
            capacity.plan_replica(self._platform.settings, entry, shared=True)

    def _require_trainable(self, base_model_id: str, rank: int) -> None:
        """Raise what creating the smallest job of this rank would, which is a supervised one in 4 bits."""
        entry = self._entry(base_model_id)
        catalog.require_hardware(self._platform, entry)
        catalog.require_offered(self._session, base_model_id)
        require_rank(self._platform.settings, rank, "model")
        capacity.plan_job(self._platform.settings, entry, Hyperparameters(lora_rank=rank, base_bits=4), "supervised")


def _refusal(check: Callable[..., None], *arguments: object) -> str | None:
    """Return the message with which `check` refuses its arguments, or None if it accepts them."""
    try:
        check(*arguments)
    except (ApiError, DoesNotFitError) as error:
        return error.message
    return None
