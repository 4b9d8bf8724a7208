"""The operations of `client.models` that any tenant may call. The operator's are in `catalog.py`."""

from tunery.schemas.base import Deleted
from tunery.schemas.models import Model
from tunery.sdk.transport.plans import Plan, Request, fetch, fetch_all, path_of


def list_models() -> Plan[list[Model]]:
    """Base models, then your own models, checkpoints and aliases."""
    return fetch_all(Model, "/models")


def get_model(model: str) -> Plan[Model]:
    return fetch(Model, Request("GET", path_of("models", model)))


def delete_model(model: str) -> Plan[Deleted]:
    return fetch(Deleted, Request("DELETE", path_of("models", model)))
