"""The operations of `client.aliases`.

An alias is a stable name that you can point at one model and later at another. Each change takes an
`expected_version`, and is refused with the status 409 if the alias is at another version.
"""

import warnings

from tunery.schemas.aliases import Alias
from tunery.schemas.base import Deleted
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


def set_alias(
    name: str,
    model: str,
    *,
    canary: str | None = None,
    canary_weight: float = 0.1,
    keep_canary: bool | None = None,
    expected_version: int | None = None,
) -> Plan[Alias]:
    """Point `name` at `model`. If you give a `canary` model, it gets the share `canary_weight` of the requests.

    Without `canary`, `keep_canary` says whether the alias keeps the canary that it has. If you leave that out too, the
    canary is removed with a warning. With `expected_version=0`, the alias is only created, and never moved.
    """
    body = {
        "model": model,
        "canary": {"model": canary, "weight": canary_weight} if canary else None,
        "keep_canary": keep_canary or None,
        "expected_version": expected_version,
    }
    alias = yield from fetch(Alias, Request("PUT", path_of("aliases", name), json=body))
    if alias.removed_canary and not canary and keep_canary is None:
        warnings.warn(
            f"Setting the alias {name} removed its canary, {alias.removed_canary.model}. "
            "Pass keep_canary=True to keep a canary, or keep_canary=False to remove it without this warning.",
            stacklevel=1,
        )
    return alias


def get_alias(name: str) -> Plan[Alias]:
    return fetch(Alias, Request("GET", path_of("aliases", name)))


def list_aliases(limit: int | None = None) -> Plan[list[Alias]]:
    """List your aliases, most recently changed first."""
    return fetch_all(Alias, "/aliases", limit)


def alias_history(name: str, limit: int | None = None) -> Plan[list[Alias]]:
    """List the alias's versions, newest first."""
    return fetch_all(Alias, path_of("aliases", name, "history"), limit)


def roll_back_alias(name: str, *, expected_version: int | None = None) -> Plan[Alias]:
    """Undo the alias's latest change. Calling this again goes further back, but the client's own retries never do."""
    body = {"expected_version": expected_version}
    return fetch(Alias, Request("POST", path_of("aliases", name, "rollback"), json=body, creates=True))


def delete_alias(name: str, *, expected_version: int | None = None) -> Plan[Deleted]:
    """Delete the alias and its history. The models that it pointed at stay."""
    return fetch(Deleted, Request("DELETE", path_of("aliases", name), {"expected_version": expected_version}))
