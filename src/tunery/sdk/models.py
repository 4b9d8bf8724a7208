"""The operations of `client.models` that any tenant may call. The operator's are in `catalog.py`."""

from tunery.schemas.base import Deleted
from tunery.schemas.models import Model
from tunery.sdk.transport.plans import Plan, Request, delete_at, fetch, fetch_all, path_of


def list_models() -> Plan[list[Model]]:
    """List base models first, then your own models, checkpoints and aliases.

    A model that this installation cannot run is listed too, with the reason in `cannot_serve` or `cannot_train`.
    """
    return fetch_all(Model, "/models")


def get_model(model: str) -> Plan[Model]:
    return fetch(Model, Request("GET", path_of("models", model)))


def delete_model(model: str) -> Plan[Deleted]:
    """Delete a fine-tuned model or a checkpoint."""
    return delete_at("models", model)
