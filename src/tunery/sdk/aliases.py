"""The operations of `client.aliases`.

An alias is a stable name that you can point at one model and later at another.
"""

from tunery.schemas.aliases import Alias
from tunery.schemas.base import Deleted
from tunery.sdk.transport.plans import Plan, Request, delete_at, fetch, fetch_all, path_of


def set_alias(name: str, model: str, *, canary: str | None = None, canary_weight: float = 0.1) -> Plan[Alias]:
    """Point `name` at `model`. If you give a `canary` model, it gets the share `canary_weight` of the requests."""
    body = {"model": model, "canary": {"model": canary, "weight": canary_weight} if canary else None}
    return fetch(Alias, Request("PUT", path_of("aliases", name), json=body))


def get_alias(name: str) -> Plan[Alias]:
    return fetch(Alias, Request("GET", path_of("aliases", name)))


def list_aliases(limit: int | None = None) -> Plan[list[Alias]]:
    """List your aliases, most recently changed first."""
    return fetch_all(Alias, "/aliases", limit)


def alias_history(name: str, limit: int | None = None) -> Plan[list[Alias]]:
    """List the alias's versions, newest first."""
    return fetch_all(Alias, path_of("aliases", name, "history"), limit)


def roll_back_alias(name: str) -> Plan[Alias]:
    """Undo the alias's latest change. Calling this again goes further back."""
    return fetch(Alias, Request("POST", path_of("aliases", name, "rollback")))


def delete_alias(name: str) -> Plan[Deleted]:
    """Delete the alias and its history. The models that it pointed at stay."""
    return delete_at("aliases", name)
