"""Adds a base model to the catalog: fetches it, checks and tries it, and reads from it what the operator left out."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from tunery.catalog import capacity, downloads
from tunery.catalog import service as catalog
from tunery.catalog import sources as model_sources
from tunery.catalog.chat_templates import abilities
from tunery.catalog.quantised import UnusableError, read_quantisation, require_trainable
from tunery.catalog.serving_weights import with_serving_weights
from tunery.catalog.shipped import CONFIRMED_COMMITS, is_unpinned, standard_entry
from tunery.catalog.trial import Trial
from tunery.core.platform import Platform
from tunery.families.architecture import Architecture
from tunery.families.templates import own_template
from tunery.memory.dimensions import Dimensions
from tunery.schemas.base import InvalidInputError, explain
from tunery.schemas.catalog import BaseModelRequest, ListedEntry
from tunery.schemas.models import ADAPTER_CONFIG, HARDWARE_PROFILES, CatalogEntry, Prices, ProfileName, Quantisation
from tunery.weights import WEIGHTS_INDEX, linear_modules

Content = TypeVar("Content", bound=BaseModel)
_OTHER_TASKS = re.compile("MaskedLM|Classification|QuestionAnswering")  # in the names of transformers' classes


class _TextConfig(BaseModel):
    max_position_embeddings: int | None = None


class _Config(_TextConfig):
    model_type: str
    architectures: list[str] | None = None
    is_encoder_decoder: bool | None = None
    text_config: _TextConfig | None = None


class _AddedToken(BaseModel):
    content: str
    special: bool = False


class _Tokenizer(BaseModel):
    added_tokens: list[_AddedToken] = []


class _Index(BaseModel):
    weight_map: dict[str, str]


def add_base_model(
    platform: Platform, request: BaseModelRequest, tenant_id: str | None, revive: bool = True
) -> ListedEntry:
    """Fetch, check and try a model, and add it to the catalog.

    An existing entry of the same name supplies the defaults, so adding a shipped model only downloads it.
    `revive` is that of `catalog.add`.
    """
    from_hub = model_sources.is_hub_id(request.source)
    name = request.id or (request.source if from_hub else None)
    if not name:
        raise InvalidInputError("id: a model from a folder or S3 needs a name, such as acme/support-sft", "id")
    with platform.db.read() as session:
        row = catalog.latest(session, name)
    if row and not tenant_id:  # leaving the tenant out must never publish a private model
        tenant_id = row.tenant_id
    earlier = catalog.entry_of(row) if row and row.tenant_id == tenant_id else None
    revision = request.revision
    if not revision and earlier and earlier.source == request.source:
        revision = earlier.revision or CONFIRMED_COMMITS.get(earlier.source)
    with model_sources.fetch(platform.settings, request.source, revision, with_weights=False) as (folder, revision):
        try:
            entry = _build_entry(platform, request, name, folder, revision, earlier)
        except ValidationError as error:
            raise explain(error.errors()) from None
        model = _dimensions(folder)
        trial = Trial(platform, entry, folder, earlier, request.skip_trial)
        if from_hub:  # the trial goes before a long download. Otherwise it goes last, as the slowest check
            trial.run()
            model_sources.download(request.source, revision)
        entry = entry.model_copy(update={"quantisation": _check_weights(folder, request.source)})
        with with_serving_weights(platform.settings, request, earlier, entry, folder) as entry:
            # This raises if the model is too large to serve.
            capacity.plan_replica(platform.settings, entry, shared=True, model=model)
            trial.run()
            trial.check_weights()
            added = catalog.add(platform, entry, tenant_id, request.replace, revive)
    if not platform.compute.workloads_download:
        downloads.mark_cached(entry)
    return added.model_copy(update={"warnings": trial.warnings})


def _build_entry(
    platform: Platform, request: BaseModelRequest, name: str, folder: Path, revision: str, earlier: CatalogEntry | None
) -> CatalogEntry:
    """Build the entry. The request's fields come first, then the model's files, then the earlier or standard entry."""
    config = _check_files(folder, request.source)
    profile = request.hardware_profile or _default_profile(platform, earlier)
    defaults = earlier if earlier and earlier.hardware_profile == profile else standard_entry(name, None, profile)
    custom_template = request.chat_template or None
    if not custom_template and earlier and earlier.source == request.source:
        custom_template = earlier.chat_template
    if request.placement:
        hardware = HARDWARE_PROFILES[profile].model_copy(update={"placement": request.placement})
        if refusal := platform.compute.refusal(hardware):
            raise InvalidInputError(f"placement: {refusal}", "placement")
    template = custom_template or own_template(folder)
    added_tokens = _read_json(folder / "tokenizer.json", _Tokenizer).added_tokens
    special_tokens = {token.content for token in added_tokens if token.special}
    template_abilities = abilities(template, special_tokens, Architecture.read(folder).family.chat_formats)
    model_limit = (config.text_config or config).max_position_embeddings
    if model_limit and (request.context_length or 0) > model_limit:
        raise InvalidInputError(f"context_length: the model's own limit is {model_limit:,}", "context_length")
    default_context = min(defaults.context_length, model_limit or defaults.context_length)
    if not (defaults is earlier and earlier.source == request.source):
        # Only within this context does a model with longrope answer as it does in stock transformers.
        default_context = min(default_context, _dimensions(folder).short_rope_context or default_context)
    # The price of dedicated serving follows the price of training, unless the two were set apart.
    follows_training = defaults.prices.dedicated_seconds == defaults.prices.training_seconds
    prices = defaults.prices.model_dump(exclude={"dedicated_seconds"} if follows_training else set())
    fields: dict[str, Any] = {
        **defaults.model_dump(),
        **asdict(template_abilities),
        "context_length": default_context,
        **request.model_dump(exclude_none=True, include=set(CatalogEntry.model_fields)),
        "prices": Prices(**prices | request.prices.model_dump(exclude_none=True)),
        "quantisation": None,  # these two follow from the weights, which may not be here yet
        "serving_weights": None,
    }
    return CatalogEntry(**fields | {"id": name, "revision": revision, "chat_template": custom_template})


def _default_profile(platform: Platform, earlier: CatalogEntry | None) -> ProfileName:
    """Return the earlier entry's profile, unless that is an unpinned shipped model which could not run here."""
    if not earlier or (is_unpinned(earlier) and platform.compute.refusal(earlier.hardware)):
        return "cpu"
    return earlier.hardware_profile


def _check_files(folder: Path, source: str) -> _Config:
    """Return the model's configuration, or raise `InvalidInputError` if that or the tokenizer rules the model out."""
    if not (folder / "config.json").exists():
        hint = " It holds an adapter: use `tunery adapters upload`." if (folder / ADAPTER_CONFIG).exists() else ""
        raise _refusal(source, f"has no config.json.{hint}")
    config = _read_json(folder / "config.json", _Config)
    if config.is_encoder_decoder:
        raise _refusal(source, f"({config.model_type}) is an encoder-decoder model, and Tunery trains only decoders.")
    if name := next(filter(_OTHER_TASKS.search, config.architectures or []), None):
        raise _refusal(source, f"({config.model_type}) is a {name}, which does not write text.")
    if not (folder / "tokenizer.json").exists():
        raise _refusal(source, "has no tokenizer.json. Save the tokenizer beside the model.")
    return config


def _check_weights(folder: Path, source: str) -> Quantisation | None:
    """Return how the weights are quantised, or raise `InvalidInputError` if jobs cannot load them."""
    index = folder / WEIGHTS_INDEX
    weight_names = _read_json(index, _Index).weight_map.values() if index.exists() else ["model.safetensors"]
    for name in sorted(set(weight_names)):
        if not (folder / name).exists():
            raise _refusal(source, f"has no {name}. Only safetensors weights are loaded.")
    try:
        require_trainable(folder)
        linear_modules(folder)  # this reads each file's header
        return read_quantisation(folder)
    except SafetensorError as error:
        raise _refusal(source, f"has weights that are cut off or damaged: {error}") from None
    except UnusableError as error:
        raise _refusal(source, str(error)) from None


def _refusal(source: str, problem: str) -> InvalidInputError:
    return InvalidInputError(f"source: {source} {problem}", "source")


def _dimensions(folder: Path) -> Dimensions:
    try:
        return Dimensions.read(folder)
    except ValueError as error:
        raise InvalidInputError(f"source: config.json: {error}", "source") from None


def _read_json(path: Path, kind: type[Content]) -> Content:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise InvalidInputError(f"source: {path.name}: {explain(error.errors())}", "source") from None
