"""Loads on the control plane: listings of as many models as a tenant may have, and webhooks that never answer."""

import json
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy
import safetensors.numpy

from benchmarks.neighbours.scene import Load, without_pause
from benchmarks.neighbours.tenant_services import PROBES, accepted, hanging, webhook
from tunery.accounts.webhooks.service import MAX_WEBHOOKS
from tunery.schemas.models import tensor_names
from tunery.serving.aliases.service import MAX_ALIASES

ADAPTERS = 500
TESTS_A_MINUTE = 10  # the most that one webhook may be sent


def smallest_adapter(scene):
    """Return the files of an adapter of rank 1 on one layer of the base model."""
    width = json.loads(Path(scene.entry.source, "config.json").read_text())["hidden_size"]
    down, up = tensor_names("model.layers.0.self_attn.q_proj")
    weights = safetensors.numpy.save({down: numpy.ones((1, width), "f"), up: numpy.ones((width, 1), "f")})
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "target_modules": ["q_proj"]}
    return {"adapter_config": json.dumps(config).encode(), "adapter_model": weights}


@contextmanager
def model_listings(scene):
    http = scene.noisy.http
    upload = partial(http.post, "/v1/adapters", data={"base_model": scene.entry.id}, files=smallest_adapter(scene))
    models = [accepted(upload)["model"] for _ in range(ADAPTERS)]
    for number in range(MAX_ALIASES):
        accepted(partial(http.put, f"/v1/aliases/alias-{number}", json={"model": models[number % ADAPTERS]}))

    def call():
        reply = http.get("/v1/models")
        assert reply.status_code in (200, 429), reply.text

    with without_pause(call, threads=50):
        yield


@contextmanager
def hanging_webhooks(scene):
    with hanging(scene), ExitStack() as stack:
        for _ in range(MAX_WEBHOOKS):
            webhook_id = stack.enter_context(webhook(scene, scene.noisy))
            for _ in range(TESTS_A_MINUTE):
                accepted(partial(scene.noisy.http.post, f"/v1/webhooks/{webhook_id}/test"))
        yield


LOADS = [
    Load("Fifty listings of 1,500 models at once", model_listings, PROBES),
    Load("Ten hanging webhooks", hanging_webhooks, PROBES),
]
