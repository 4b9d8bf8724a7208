"""The operations of `client.adapters`. An adapter is the LoRA weights behind a fine-tuned model or a checkpoint."""

import os
from pathlib import Path

from tunery.schemas.base import Deleted
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS, Adapter
from tunery.sdk.errors import TuneryError
from tunery.sdk.helpers.downloads import download_folder
from tunery.sdk.transport.plans import Plan, Request, delete_at, fetch, fetch_all, path_of


def list_adapters(limit: int | None = None) -> Plan[list[Adapter]]:
    """List your adapters, newest first."""
    return fetch_all(Adapter, "/adapters", limit)


def upload_adapter(base_model: str, folder: str | os.PathLike[str], *, thinking: bool = False) -> Plan[Adapter]:
    """Import a LoRA adapter from a folder that PEFT saved.

    You can call the result's `model` at once. Set `thinking` if the adapter was trained to reason before it answers.
    The result's `notes` say what was converted, if the adapter was not a plain LoRA with the base model's names.
    """
    if missing := [name for name in ADAPTER_FILES if not Path(folder, name).is_file()]:
        raise TuneryError(f"{Path(folder, missing[0])} is missing. Save the adapter with PEFT's save_pretrained.")
    with Path(folder, ADAPTER_CONFIG).open("rb") as config, Path(folder, ADAPTER_WEIGHTS).open("rb") as weights:
        files = {"adapter_config": (ADAPTER_CONFIG, config), "adapter_model": (ADAPTER_WEIGHTS, weights)}
        form = {"base_model": base_model, "thinking": str(thinking).lower()}
        request = Request("POST", "/adapters", form=form, files=dict(files), creates=True)
        return (yield from fetch(Adapter, request))


def delete_adapter(adapter_id: str) -> Plan[Deleted]:
    """Delete an adapter. Its model's name stops working."""
    return delete_at("adapters", adapter_id)


def download_adapter(adapter: str, folder: str | os.PathLike[str]) -> Plan[Path]:
    """Save an adapter, given its id or its model's name, as a folder that PEFT loads."""
    if existing := [name for name in ADAPTER_FILES if Path(folder, name).exists()]:
        raise TuneryError(f"{Path(folder, existing[0])} exists. Choose another folder, or remove it.")
    matches = yield from fetch_all(Adapter, "/adapters", model=adapter)
    return (yield from download_folder(path_of("adapters", matches[0].id if matches else adapter, "content"), folder))
