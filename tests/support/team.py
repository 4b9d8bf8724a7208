"""Gives a staged tenant more keys."""

from tunery.accounts.callers import authenticate
from tunery.core.ids import digest


def teammate(stage, owner, scope="train", name="ana", **fields):
    """Return a client with a new key of `owner`'s tenant. Its `key` is the reply that made the key."""
    key = owner.post("/v1/keys", json={"name": name, "scope": scope, **fields}).raise_for_status().json()
    client = stage.client(key["api_key"])
    client.key = key
    return client


def caller_of(stage, client):
    return authenticate(stage.platform, digest(client.headers["authorization"].removeprefix("Bearer ")))


def actor(client, via=None):
    """Return what the API shows for an action of a `teammate`."""
    key = client.key
    return {"key_id": key["id"], "key_name": key["name"], "key_ends_with": key["ends_with"], "via": via}


def needs_full(reply):
    """Return whether a request was refused with the advice that it needs a full key."""
    error = reply.json()["error"] if reply.status_code == 403 else {}
    return error.get("code") == "insufficient_scope" and 'needs a key with the scope "full"' in error["message"]
