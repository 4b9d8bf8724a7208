"""Adds a base model to the catalog: fetches it, checks its files and reads from them what the operator left out."""

from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError

from tunery.catalog import capacity, downloads
from tunery.catalog import service as catalog
from tunery.catalog import sources as model_sources
from tunery.catalog.chat_templates import abilities
from tunery.catalog.shipped import standard_entry
from tunery.core.platform import Platform
from tunery.memory.dimensions import Dimensions
from tunery.schemas.base import InvalidInputError, explain
from tunery.schemas.catalog import BaseModelRequest, ListedEntry
from tunery.schemas.models import ADAPTER_CONFIG, HARDWARE_PROFILES, CatalogEntry, Prices
from tunery.weights import linear_modules

Content = TypeVar("Content", bound=BaseModel)


class _Config(BaseModel):
    model_type: str
    max_position_embeddings: int | None = None
    quantization_config: object = None


class _NamedTemplate(BaseModel):
    name: str
    template: str


class _TokenizerConfig(BaseModel):
    chat_template: str | list[_NamedTemplate] | None = None


class _AddedToken(BaseModel):
    content: str
    special: bool = False


class _Tokenizer(BaseModel):
    added_tokens: list[_AddedToken] = []


class _Index(BaseModel):
    weight_map: dict[str, str]


def add_base_model(platform: Platform, request: BaseModelRequest, tenant_id: str | None) -> ListedEntry:
    """Where the name is taken, its entry gives the defaults, so naming a shipped model only fills the cache."""
    if not (name := request.id or (request.source if model_sources.is_hub_id(request.source) else None)):
        raise InvalidInputError("id: a model from a folder or S3 needs a name, such as acme/support-sft", "id")
    with platform.db.read() as session:
        row = catalog.latest(session, name)
    if row and not tenant_id:  # leaving the tenant out must never publish a private model
        tenant_id = row.tenant_id
    earlier = catalog.entry_of(row) if row and row.tenant_id == tenant_id else None
    revision = request.revision or (earlier.revision if earlier and earlier.source == request.source else None)
    with model_sources.fetch(platform.settings, request.source, revision) as (folder, revision):
        try:
            entry = _entry(platform, request, name, folder, revision, earlier)
        except ValidationError as error:
            raise explain(error.errors()) from None
        capacity.plan_replica(platform.settings, entry, shared=True, model=_dimensions(folder))  # or it cannot fit
        added = catalog.add(platform, entry, tenant_id, request.replace)
    if model_sources.is_hub_id(request.source) and not platform.compute.workloads_download:
        downloads.mark_cached(entry)
    return added


def _entry(
    platform: Platform, request: BaseModelRequest, name: str, folder: Path, revision: str, earlier: CatalogEntry | None
) -> CatalogEntry:
    config = _check_files(folder, request.source)
    profile = request.hardware_profile or (earlier.hardware_profile if earlier else "cpu")
    defaults = earlier if earlier and earlier.hardware_profile == profile else standard_entry(name, None, profile)
    override = request.chat_template or (
        earlier.chat_template if earlier and earlier.source == request.source else None
    )
    if request.placement and (
        refusal := platform.compute.refusal(
            HARDWARE_PROFILES[profile].model_copy(update={"placement": request.placement})
        )
    ):
        raise InvalidInputError(f"placement: {refusal}", "placement")
    found = abilities(override or own_template(folder), _special_tokens(folder))
    longest = config.max_position_embeddings
    if longest and (request.context_length or 0) > longest:
        raise InvalidInputError(f"context_length: the model's own limit is {longest:,}", "context_length")
    follows_training = defaults.prices.dedicated_seconds == defaults.prices.training_seconds
    prices = defaults.prices.model_dump(exclude={"dedicated_seconds"} if follows_training else set())
    fields: dict[str, Any] = {
        **defaults.model_dump(),
        **asdict(found),
        "context_length": min(defaults.context_length, longest or defaults.context_length),
        **request.model_dump(exclude_none=True, include=set(CatalogEntry.model_fields)),
        "prices": Prices(**prices | request.prices.model_dump(exclude_none=True)),
    }
    return CatalogEntry(**fields | {"id": name, "revision": revision, "chat_template": override})


def _check_files(folder: Path, source: str) -> _Config:
    def refusal(problem: str) -> InvalidInputError:
        return InvalidInputError(f"source: {source} {problem}", "source")

    if not (folder / "config.json").exists():
        adapter = " It holds an adapter: use `tunery adapters upload`." if (folder / ADAPTER_CONFIG).exists() else ""
        raise refusal(f"has no config.json.{adapter}")
    if (config := _read(folder / "config.json", _Config)).quantization_config:
        raise refusal("is quantised. Adapters are trained on, and merged into, unquantised weights.")
    if not (folder / "tokenizer.json").exists():
        raise refusal("has no tokenizer.json. Save the tokenizer beside the model.")
    index = folder / "model.safetensors.index.json"
    for name in sorted(set(_read(index, _Index).weight_map.values())) if index.exists() else ["model.safetensors"]:
        if not (folder / name).exists():
            raise refusal(f"has no {name}. Only safetensors weights are loaded.")
    try:
        if not linear_modules(folder):
            raise refusal("has no linear layers under `layers`, which is where adapters go.")
    except SafetensorError as error:
        raise refusal(f"has weights that are cut off or damaged: {error}") from None
    return config


def _dimensions(folder: Path) -> Dimensions:
    try:
        return Dimensions.read(folder)
    except ValueError as error:
        raise InvalidInputError(f"source: config.json: {error}", "source") from None


def _special_tokens(folder: Path) -> set[str]:
    return {token.content for token in _read(folder / "tokenizer.json", _Tokenizer).added_tokens if token.special}


def own_template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8", "replace")
    path = folder / "tokenizer_config.json"
    template = _read(path, _TokenizerConfig).chat_template if path.exists() else None
    if isinstance(template, list):
        template = next((each.template for each in template if each.name == "default"), None)
    if not template:
        raise InvalidInputError("chat_template: the model has none of its own, so give one", "chat_template")
    return template


def _read(path: Path, kind: type[Content]) -> Content:
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise InvalidInputError(f"source: {path.name}: {explain(error.errors())}", "source") from None
