"""The SDK's operations on the catalog and on pools. They need the admin key."""

from typing import Literal, TypedDict, Unpack

from tunery.schemas.catalog import ListedEntry
from tunery.schemas.deployments import Pool
from tunery.schemas.models import Precision
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


class BaseModelOptions(TypedDict, total=False):
    """`tunery.schemas.catalog.BaseModelRequest` gives each one's meaning."""

    id: str | None
    revision: str | None
    context_length: int | None
    hardware_profile: Literal["cpu", "gpu"] | None
    learning_rate: float | None
    precision: Precision | None
    placement: str | None
    prices: dict[str, int]
    chat_template: str | None
    tenant: str | None
    replace: bool


def add_base_model(source: str, **options: Unpack[BaseModelOptions]) -> Plan[ListedEntry]:
    """`source` is a Hugging Face id, an absolute path on the server or `s3://bucket/prefix`. It waits for the files."""
    return fetch(ListedEntry, Request("POST", "/admin/models", json={"source": source, **options}, slow=True))


def retire_base_model(model: str) -> Plan[ListedEntry]:
    """Take it off the list. Its adapters, deployments and aliases go on answering."""
    return fetch(ListedEntry, Request("DELETE", path_of("admin", "models", model)))


def list_catalog() -> Plan[list[ListedEntry]]:
    """Every entry: private, replaced and retired ones too."""
    return fetch_all(ListedEntry, "/admin/models")


def list_pools() -> Plan[list[Pool]]:
    return fetch_all(Pool, "/admin/pools")


def scale_pool(model: str, *, min_replicas: int | None = None, max_replicas: int | None = None) -> Plan[Pool]:
    """Set the bounds of a base model's shared pool."""
    body = {"min_replicas": min_replicas, "max_replicas": max_replicas}
    return fetch(Pool, Request("PATCH", path_of("admin", "pools", model), json=body))


def pin_adapter(adapter: str) -> Plan[Pool]:
    """Keep an adapter, given its id or its model's name, loaded on every replica, and its pool running."""
    return fetch(Pool, Request("PUT", path_of("admin", "pins", adapter)))


def unpin_adapter(adapter: str) -> Plan[Pool]:
    return fetch(Pool, Request("DELETE", path_of("admin", "pins", adapter)))
