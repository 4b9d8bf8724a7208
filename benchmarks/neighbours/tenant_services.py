"""The tenants' own services, which answer only the quiet tenant, and the probes of its grader and its webhook."""

import queue
import threading
from contextlib import contextmanager
from functools import partial

from tests.support.server import eventually

RUN = "/v1/fine_tuning/alpha/graders/run"

_arrived = queue.SimpleQueue()  # the quiet tenant's events
_quiet_webhooks = set()
_answer_at_last = threading.Event()


def accepted(send):
    """Send a request until no rate limit refuses it, and return the reply's JSON."""
    replies = eventually(lambda: [reply] if (reply := send()).status_code != 429 else [], seconds=120)
    return replies[0].raise_for_status().json()


def python(top_level):
    return {"type": "python", "source": f"{top_level}\ndef grade(sample, item): return 1"}


def _receive(body):
    if body.get("data", {}).get("id") in _quiet_webhooks:
        _arrived.put(body)
    else:
        _answer_at_last.wait()
    return 204, None


@contextmanager
def hanging(scene):
    """Leave every call to the outside service unanswered until exit, except the quiet tenant's events."""
    scene.outside.answer = _receive
    _answer_at_last.clear()
    try:
        yield
    finally:
        _answer_at_last.set()


@contextmanager
def webhook(scene, tenant):
    """Yield the id of a new webhook of the tenant's, which is deleted afterwards."""
    webhook_id = accepted(partial(tenant.http.post, "/v1/webhooks", json={"url": scene.outside.url}))["id"]
    try:
        yield webhook_id
    finally:
        accepted(partial(tenant.http.delete, f"/v1/webhooks/{webhook_id}"))


def delivery(scene):
    """Send the quiet tenant an event, and wait for it. The webhook is new, since one can be tested only so often."""
    scene.outside.answer = _receive
    with webhook(scene, scene.quiet) as webhook_id:
        _quiet_webhooks.add(webhook_id)
        scene.quiet.http.post(f"/v1/webhooks/{webhook_id}/test").raise_for_status()
        _arrived.get(timeout=600)


def try_grader(scene):
    reply = scene.quiet.http.post(RUN, json={"grader": python(""), "model_sample": "a"}, timeout=600)
    assert reply.raise_for_status().json()["reward"] == 1


PROBES = {"A grader's try": try_grader, "A webhook's delivery": delivery}
