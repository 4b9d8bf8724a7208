"""Loads of graders that are slow to load, burn the CPU, hang on a service, or have the most text to get through."""

import json
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx

from benchmarks.neighbours.scene import Load, without_pause
from benchmarks.neighbours.tenant_services import PROBES, RUN, hanging, python
from tests.support import tasks
from tests.support.server import eventually

SENDERS = 8  # twice what one tenant may run at once
CLIENT_SECONDS = 3  # how long a noisy client waits before it gives up


def abandoning(tenant, path, body):
    """Keep sending a request, and giving up on it if it is not answered in time."""
    content = json.dumps(body, ensure_ascii=False).encode()

    def send():
        with suppress(httpx.ReadTimeout):
            headers = {"Content-Type": "application/json"}
            reply = tenant.http.post(path, content=content, headers=headers, timeout=CLIENT_SECONDS)
            assert reply.status_code in (200, 429), reply.text
            time.sleep(0.1)

    return without_pause(send, SENDERS)


def sandboxes(scene):
    return [each for each in scene.server.workloads("tunery.graders.worker") if "/graders/" in each.cwd()]


@contextmanager
def slow_resumes(scene):
    noisy = scene.noisy
    file = noisy.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": b"{}"}).json()["id"]
    # The job fails on its file, so no training adds to the load. A resume loads its grader before it looks at that.
    job = noisy.http.post("/v1/fine_tuning/jobs", json={**tasks.job_body(file), "model": scene.entry.id})
    job_id = job.raise_for_status().json()["id"]
    eventually(lambda: noisy.sdk.jobs.get(job_id).finished, 120)
    with abandoning(noisy, f"/v1/fine_tuning/jobs/{job_id}/resume", {"grader": python("import time; time.sleep(25)")}):
        eventually(lambda: len(sandboxes(scene)) >= 4)
        yield


@contextmanager
def burning_graders(scene):
    with abandoning(scene.noisy, RUN, {"grader": python("while True: pass"), "model_sample": "a"}):
        eventually(lambda: len(sandboxes(scene)) >= 4)
        yield


@contextmanager
def hanging_service(scene):
    outside = scene.outside
    outside.requests.clear()
    body = {"grader": {"type": "http", "url": outside.url}, "model_sample": "a"}
    with hanging(scene), ExitStack() as stack:
        for tenant in (scene.noisy, scene.server.tenant("also noisy")):
            stack.enter_context(abandoning(tenant, RUN, body))
        eventually(lambda: len(outside.requests) >= 8)
        yield


def combination(part, count):
    return {"type": "multi", "graders": {f"part{number}": part for number in range(count)}}


@contextmanager
def long_text_checks(scene):
    """Each accent must be sorted among the others, and each ligature normalises to 18 characters."""
    answer = "a" + "\u0301\u0316" * 20_000 + "\ufdfa" * 150_000
    grader = combination({"type": "forbidden", "phrases": ["sorry"]}, 16)
    with abandoning(scene.noisy, RUN, {"grader": grader, "model_sample": answer}):
        time.sleep(1)
        yield


@contextmanager
def long_sources(scene):
    grader = combination(python("0\n" * 130_000), 8)
    with abandoning(scene.noisy, RUN, {"grader": grader, "model_sample": "a"}):
        time.sleep(2)
        yield


LOADS = [
    Load("Resumes with slow graders", slow_resumes, PROBES),
    Load("Graders that burn the CPU", burning_graders, PROBES),
    Load("Two tenants' abandoned graders against a hanging service", hanging_service, PROBES),
    Load("Ready-made graders on the longest answers", long_text_checks, PROBES),
    Load("Graders with the longest sources", long_sources, PROBES),
]
