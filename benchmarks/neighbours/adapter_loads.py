"""Loads on a replica's agent: a tenant calls, without pause, an adapter of its own that cannot be loaded."""

import json
import shutil
from contextlib import contextmanager

from benchmarks.neighbours.scene import Load, without_pause
from tunery.engine.replica.adapter_proof import write_adapter
from tunery.schemas.models import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from tunery.weights import linear_modules, model_folder


def new_adapter(scene, tenant):
    layer, shape = min(item for item in linear_modules(model_folder(scene.entry)).items() if "q_proj" in item[0])
    folder = write_adapter(scene.folder / "adapter", layer, shape, 1)
    config = json.loads((folder / ADAPTER_CONFIG).read_text())
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config | {"peft_type": "LORA"}))
    adapter = tenant.sdk.adapters.upload(scene.entry.id, folder)
    shutil.rmtree(folder)
    return adapter


def chat(tenant, adapter):
    body = {"model": adapter.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    return tenant.http.post("/v1/chat/completions", json=body, timeout=600)


@contextmanager
def missing_adapter(scene):
    adapter = new_adapter(scene, scene.noisy)
    (scene.server.folder / "blobs/tenants" / scene.noisy.id / "adapters" / adapter.id / ADAPTER_WEIGHTS).unlink()

    def call():
        reply = chat(scene.noisy, adapter)
        assert reply.status_code in (409, 429), reply.text

    call()
    with without_pause(call, threads=8):
        yield


def first_call_of_an_adapter(scene):
    chat(scene.quiet, new_adapter(scene, scene.quiet)).raise_for_status()


LOADS = [
    Load("An adapter whose blob is missing", missing_adapter, {"Import and call an adapter": first_call_of_an_adapter})
]
