"""Loads on the control plane: listings of as many models as a tenant may have, and webhooks that never answer."""

import json
import queue
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy
import safetensors.numpy

from benchmarks.neighbours.scene import Load, without_pause
from tests.support.server import eventually
from tunery.accounts.webhooks.service import MAX_WEBHOOKS
from tunery.schemas.models import tensor_names
from tunery.serving.aliases.service import MAX_ALIASES

ADAPTERS = 500
TESTS_A_MINUTE = 10  # the most that one webhook may be sent

_arrived = queue.SimpleQueue()  # the quiet tenant's events
_hanging = set()  # the ids of the noisy tenant's webhooks
_answer_at_last = threading.Event()


def accepted(send):
    """Send a request until no rate limit refuses it, and return the reply's JSON."""
    replies = eventually(lambda: [reply] if (reply := send()).status_code != 429 else [], seconds=120)
    return replies[0].raise_for_status().json()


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


def receive(event):
    """Answer an event as a tenant's service would: never for the noisy tenant, and at once for the quiet one."""
    if event["data"]["id"] in _hanging:
        _answer_at_last.wait()
    else:
        _arrived.put(event)
    return 204, None


@contextmanager
def webhook(scene, tenant):
    """Yield the id of a new webhook of the tenant's, which is deleted afterwards."""
    scene.outside.answer = receive
    webhook_id = accepted(partial(tenant.http.post, "/v1/webhooks", json={"url": scene.outside.url}))["id"]
    try:
        yield webhook_id
    finally:
        accepted(partial(tenant.http.delete, f"/v1/webhooks/{webhook_id}"))


@contextmanager
def hanging_webhooks(scene):
    _answer_at_last.clear()
    with ExitStack() as stack:
        stack.callback(_answer_at_last.set)
        for _ in range(MAX_WEBHOOKS):
            webhook_id = stack.enter_context(webhook(scene, scene.noisy))
            _hanging.add(webhook_id)
            for _ in range(TESTS_A_MINUTE):
                accepted(partial(scene.noisy.http.post, f"/v1/webhooks/{webhook_id}/test"))
        yield


def delivery(scene):
    """Send the quiet tenant an event, and wait for it. The webhook is new, since one can be tested only so often."""
    with webhook(scene, scene.quiet) as webhook_id:
        scene.quiet.http.post(f"/v1/webhooks/{webhook_id}/test").raise_for_status()
        _arrived.get(timeout=600)


LOADS = [
    Load("Fifty listings of 1,500 models at once", model_listings),
    Load("Ten hanging webhooks", hanging_webhooks, {"A webhook's delivery": delivery}),
]
