"""Writes and resolves the paths by which Tinker's client knows checkpoints: `tinker://<model id>/<kind>/<name>`."""

import re
from typing import Literal

from sqlmodel import Session, col
from sqlmodel.sql.expression import SelectOfScalar

from tunery.core.errors import ApiError
from tunery.core.scope import owned
from tunery.serving.adapters.tables import AdapterRow
from tunery.tinker_api.checkpoints.tables import SaveRow
from tunery.trainer_jobs.checkpoints.tables import SavedStateRow

Kind = Literal["weights", "sampler_weights"]

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_PATH = re.compile(r"tinker://([^/]+)/(weights|sampler_weights)/([^/]+)")
_WRONG_KIND = {
    "weights": "is for sampling, and training cannot go on from it. Use a path from save_state.",
    "sampler_weights": "is a training state, which cannot be sampled. Use a path from save_weights_for_sampler.",
}


def path_of(row: SaveRow) -> str:
    return f"tinker://{row.model_id}/{row.kind}/{row.name}"


def existing(tenant_id: str) -> SelectOfScalar[SaveRow]:
    """Return the query for a tenant's checkpoints, less those whose adapter or state has been deleted another way."""
    return (
        owned(SaveRow, tenant_id)
        .outerjoin(AdapterRow, col(AdapterRow.id) == SaveRow.adapter_id)
        .outerjoin(SavedStateRow, col(SavedStateRow.id) == SaveRow.state_id)
        .where(col(AdapterRow.deleted_at).is_(None), col(SavedStateRow.deleted_at).is_(None))
    )


def find(session: Session, tenant_id: str, model_id: str, kind: str, name: str) -> SaveRow | None:
    query = existing(tenant_id).where(SaveRow.model_id == model_id, SaveRow.kind == kind, SaveRow.name == name)
    return session.exec(query).first()


def resolve(session: Session, tenant_id: str, path: str, kind: Kind | None = None, param: str = "path") -> SaveRow:
    """Return the tenant's checkpoint at a path. Another tenant's gets the same 404 as one that never existed."""
    parts = _PATH.fullmatch(path)
    if not parts:
        forms = "tinker://<training run>/weights/<name> or tinker://<training run>/sampler_weights/<name>"
        raise ApiError(400, f"{path!r:.300} is not a checkpoint's path, which has the form {forms}.", param)
    row = find(session, tenant_id, parts[1], parts[2], parts[3])
    if not row:
        message = f"There is no checkpoint {path!r:.300}. It may have expired. See list_user_checkpoints()."
        raise ApiError(404, message, param, "not_found")
    if kind and row.kind != kind:
        raise ApiError(400, f"{path} {_WRONG_KIND[kind]}", param)
    return row


def model_name(session: Session, tenant_id: str, path: str) -> str:
    """Return the name of the adapter that `save_weights_for_sampler` saved at a path."""
    row = resolve(session, tenant_id, path, "sampler_weights", "model_path")
    return session.get_one(AdapterRow, row.adapter_id).model


def is_unnamed(session: Session, tenant_id: str, model: str) -> bool:
    """Return whether a model's name is that of weights which were saved with no path."""
    query = existing(tenant_id).where(AdapterRow.model == model, col(SaveRow.name).is_(None))
    return session.exec(query).first() is not None
