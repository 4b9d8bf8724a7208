"""Loads on the API itself: more calls than the server can answer, sent without heed to its refusals."""

from benchmarks.neighbours.scene import Load, without_pause


def calls(scene, threads, method, path, **content):
    def call():
        reply = scene.noisy.http.request(method, path, **content)
        assert reply.status_code < 500, reply.text

    return without_pause(call, threads)


def writes(scene):
    return calls(scene, 50, "POST", "/v1/keys", json={"name": "noise"})


LOADS = [Load("Fifty writes at once", writes)]
