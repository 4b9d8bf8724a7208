"""One tenant's slow or abandoned grader runs do not hold up another tenant, or go on for nobody."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.processes import GRADER_WORKER, children_running
from tests.support.server import eventually
from tunery.core import slow_work
from tunery.graders.sandbox.priority import NICENESS, NICENESS_WITH_THREADS

RUN = "/v1/fine_tuning/alpha/graders/run"
QUICK = {"type": "string_check", "input": "{{sample.output_text}}", "reference": "a", "operation": "eq"}


def python(source):
    return {"type": "python", "source": f"{source}\ndef grade(sample, item): return 1"}


def test_runs_that_hang_on_a_service_hold_up_nobody_and_end_with_their_clients(server, tenant, outside):
    outside.answer = lambda _: threading.Event().wait()
    hanging = {"grader": {"type": "http", "url": outside.url}, "model_sample": "a"}
    quick = {"grader": QUICK, "model_sample": "a"}
    noisy = [server.tenant(), server.tenant()]

    def open_calls():
        connections = psutil.Process(server.process.pid).net_connections()
        return [each for each in connections if each.raddr and each.raddr.port == outside.server_port]

    with ExitStack() as clients:
        for sender in noisy * 4:
            clients.enter_context(server.unanswered(sender.key, RUN, hanging))
        eventually(lambda: len(outside.requests) == len(open_calls()) == 8)
        assert tenant.http.post(RUN, json=quick).json()["reward"] == 1
        assert noisy[0].http.post(RUN, json=quick).status_code == 429
        assert noisy[0].http.get("/v1/graders").is_success
    eventually(lambda: not open_calls(), 20, "the end of the calls")
    eventually(lambda: noisy[0].http.post(RUN, json=quick).is_success, 20)
    assert len(outside.requests) == 8


@pytest.mark.services
def test_graders_that_burn_the_cpu_give_way_and_end_with_their_clients(server, tenant):
    def niceness():
        with suppress(psutil.NoSuchProcess, ProcessLookupError):  # the sandbox's self-test starts brief workers
            workers = [each for each in server.workloads(GRADER_WORKER) if each.ppid() == server.process.pid]
            return sorted(os.getpriority(os.PRIO_PROCESS, thread.id) for each in workers for thread in each.threads())

    burn = "import threading\ndef burn():\n    while True: pass\n"
    with ExitStack() as clients:
        for source in (f"{burn}burn()", f"{burn}threading.Thread(target=burn).start(); burn()"):
            clients.enter_context(server.unanswered(tenant.key, RUN, {"grader": python(source), "model_sample": ""}))
        eventually(lambda: len(server.workloads(GRADER_WORKER)) >= 2)
        eventually(lambda: niceness() == [NICENESS, NICENESS_WITH_THREADS, NICENESS_WITH_THREADS], 20)
    # Left alone, each would burn for the 30 seconds that loading may take.
    eventually(lambda: not list((server.folder / "graders").iterdir()), 8, "the end of the sandboxes")


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_a_run_ends_at_its_deadline_while_its_code_is_running(stage, monkeypatch):
    monkeypatch.setattr(slow_work, "MAX_SECONDS", 0.3)
    monkeypatch.setattr(stage.app.state.grader_runs, "confined", True)  # skips the self-test
    reply = stage.tenant().post(RUN, json={"grader": python("import time; time.sleep(600)"), "model_sample": ""})
    assert (reply.status_code, reply.json()["error"]["code"]) == (400, "timeout")
    assert not children_running(GRADER_WORKER)


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_slow_resumes_leave_the_default_threads_free(stage, monkeypatch):
    released = threading.Event()
    loading = []
    monkeypatch.setattr(
        "tunery.api.routes.training.jobs.check_revisions", lambda *given: loading.append(given) or released.wait(60)
    )
    monkeypatch.setattr("tunery.trainer_jobs.review.revisions.request_resume", lambda *_, **__: None)
    stage.platform.settings.reconcile = False
    with stage.tenant() as client, ThreadPoolExecutor(4) as senders:
        job_id = stage.submit(client)
        default_pool = ThreadPoolExecutor(1)
        client.portal.call(lambda: asyncio.get_running_loop().set_default_executor(default_pool))
        path = f"/v1/fine_tuning/jobs/{job_id}/resume"
        resumes = [senders.submit(client.post, path, json={"grader": QUICK}) for _ in range(4)]
        try:
            eventually(lambda: len(loading) == 4, 20)
            assert default_pool.submit(lambda: "free").result(20) == "free"
        finally:
            released.set()
        assert [resume.result().status_code for resume in resumes] == [200] * 4
