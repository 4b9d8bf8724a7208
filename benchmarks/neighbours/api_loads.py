"""Loads on the API itself: more calls than the server can answer, sent without heed to its refusals."""

import json

from benchmarks.neighbours.scene import Load, without_pause


def calls(scene, threads, method, path, **content):
    def call():
        reply = scene.noisy.http.request(method, path, **content)
        assert reply.status_code < 500, reply.text

    return without_pause(call, threads)


def writes(scene):
    return calls(scene, 50, "POST", "/v1/keys", json={"name": "noise"})


def long_lists(scene):
    for _ in range(1000):
        scene.noisy.sdk.keys.create("noise")
    return calls(scene, 50, "GET", "/v1/keys?limit=1000")


def large_bodies(scene):
    """Each body is just under 4 MB of the smallest messages, and is refused once it has been parsed."""
    body = json.dumps({"model": scene.entry.id, "messages": [{"role": "user", "content": "a"}] * 110_000})
    return calls(scene, 50, "POST", "/v1/chat/completions", content=body, headers={"Content-Type": "application/json"})


LOADS = [
    Load("Fifty writes at once", writes),
    Load("Fifty long lists at once", long_lists),
    Load("Fifty large bodies at once", large_bodies),
]
