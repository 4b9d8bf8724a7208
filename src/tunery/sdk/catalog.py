"""The operations of `client.models` and `client.pools` that need the admin key.

The catalog lists the base models that the server offers. A pool is the set of replicas that serves one model.
"""

from typing import Literal, TypedDict, Unpack

from tunery.schemas.catalog import ListedEntry
from tunery.schemas.deployments import Pool
from tunery.schemas.models import Precision
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


class BaseModelOptions(TypedDict, total=False):
    """A base model's settings. `tunery.schemas.catalog.BaseModelRequest` gives their meanings."""

    id: str | None
    revision: str | None
    serving_weights: str | None
    serving_revision: str | None
    context_length: int | None
    hardware_profile: Literal["cpu", "gpu"] | None
    learning_rate: float | None
    precision: Precision | None
    placement: str | None
    prices: dict[str, int]
    chat_template: str | None
    tenant: str | None
    replace: bool
    skip_trial: bool


def add_base_model(source: str, **options: Unpack[BaseModelOptions]) -> Plan[ListedEntry]:
    """Add a base model to the catalog, and wait until the server has tried it and fetched its files.

    `source` is a Hugging Face id, an absolute path on the server, or `s3://bucket/prefix`. The trial trains and serves
    a small random copy of the model. The entry's `warnings` say if its family is not listed, and what went unproved.
    """
    return fetch(ListedEntry, Request("POST", "/admin/models", json={"source": source, **options}, slow=True))


def retire_base_model(model: str) -> Plan[ListedEntry]:
    """Stop offering a base model. Its adapters, deployments and aliases go on answering."""
    return fetch(ListedEntry, Request("DELETE", path_of("admin", "models", model)))


def list_catalog() -> Plan[list[ListedEntry]]:
    """List every base model in the catalog, including private, replaced and retired ones."""
    return fetch_all(ListedEntry, "/admin/models")


def list_pools() -> Plan[list[Pool]]:
    return fetch_all(Pool, "/admin/pools")


def scale_pool(model: str, *, min_replicas: int | None = None, max_replicas: int | None = None) -> Plan[Pool]:
    """Set the minimum and maximum number of replicas in a base model's shared pool."""
    body = {"min_replicas": min_replicas, "max_replicas": max_replicas}
    return fetch(Pool, Request("PATCH", path_of("admin", "pools", model), json=body))


def pin_adapter(adapter: str) -> Plan[Pool]:
    """Keep an adapter loaded on every replica, and keep its pool running. Give its id or its model's name."""
    return fetch(Pool, Request("PUT", path_of("admin", "pins", adapter)))


def unpin_adapter(adapter: str) -> Plan[Pool]:
    """Allow a pinned adapter to be evicted again."""
    return fetch(Pool, Request("DELETE", path_of("admin", "pins", adapter)))
