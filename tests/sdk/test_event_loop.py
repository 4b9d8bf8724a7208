"""The async client does its blocking work in threads, and calls the user's callbacks on the event loop."""

import asyncio
import io
import sqlite3
import threading
import tokenize
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.support import tasks, tiny
from tunery import AsyncTunery, JobFailedError
from tunery.sdk.transport import AsyncTransport
from tunery.sdk.transport.plans import Pause


class WatchedFile:
    """A file that reports each call of its methods, such as `read` and `write`."""

    def __init__(self, file, report):
        self._file = file
        self._report = report

    def __getattr__(self, name):
        attribute = getattr(self._file, name)

        def call(*arguments):
            self._report(name)
            return attribute(*arguments)

        return call if callable(attribute) else attribute

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


@pytest.fixture
def client(server, tenant):
    return AsyncTunery(base_url=server.url, api_key=tenant.key)


def test_files_are_not_touched_on_the_event_loop(client, tiny_entry, tmp_path, monkeypatch):
    (tmp_path / "rows.jsonl").write_text('{"prompt": "hi"}\n')
    (tmp_path / "grader").mkdir()
    (tmp_path / "grader/grader.py").write_text(tasks.LETTERS)
    (tmp_path / "grader/words.txt").write_text("hello")
    adapter_folder = tiny.save_adapter(tiny_entry, tmp_path / "adapter")
    loop_thread = threading.current_thread()
    on_loop, off_loop = set(), set()

    def report(action):
        (on_loop if threading.current_thread() is loop_thread else off_loop).add(action)

    def watched(real_open):
        def open_file(path, *arguments, **options):
            file = real_open(path, *arguments, **options)
            if not str(path).startswith(str(tmp_path)):
                return file
            report(f"open {str(path).removeprefix(str(tmp_path))}")
            return file if isinstance(file, io.TextIOBase) else WatchedFile(file, report)

        return open_file

    async def run():
        async with client:
            file = await client.files.upload(tmp_path / "rows.jsonl")
            assert await client.files.content(file.id) == b'{"prompt": "hi"}\n'
            await client.graders.save("letters", tmp_path / "grader")
            adapter = await client.adapters.upload(tasks.MODEL, adapter_folder)
            await client.adapters.download(adapter.id, tmp_path / "copy")

    with monkeypatch.context() as patch:
        patch.setattr(io, "open", watched(io.open))
        patch.setattr(tokenize, "open", watched(tokenize.open))
        asyncio.run(run())
    assert on_loop == set()
    assert off_loop >= {"open /rows.jsonl", "open /grader/grader.py", "open /grader/words.txt", "read", "write"}
    weights = "adapter_model.safetensors"
    assert (tmp_path / "copy" / weights).read_bytes() == (adapter_folder / weights).read_bytes()


def test_rows_can_come_from_an_iterator_that_works_only_on_its_own_thread(client):
    async def run():
        with closing(sqlite3.connect(":memory:")) as db:
            rows = ({"prompt": text} for (text,) in db.execute("SELECT 'hi' UNION SELECT 'ho'"))
            async with client:
                file = await client.files.upload(rows)
                assert await client.files.content(file.id) == b'{"prompt": "hi"}\n{"prompt": "ho"}\n'

    asyncio.run(run())


def test_requests_go_on_while_the_users_own_threads_are_all_busy(client):
    async def run():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        uploaded = threading.Event()
        busy = loop.run_in_executor(None, uploaded.wait, 30)
        async with client:
            await client.files.upload([{"prompt": "hi"}])
        uploaded.set()
        assert await busy, "the upload waited for the loop's default thread"

    asyncio.run(run())


def test_a_callback_runs_on_the_event_loop(client, tenant):
    job = tasks.start(tenant)
    tenant.sdk.jobs.cancel(job)

    async def run():
        loops = []
        async with client:
            with pytest.raises(JobFailedError, match="was cancelled"):
                await client.jobs.wait(job, on_event=lambda _: loops.append(asyncio.get_running_loop()))
        assert set(loops) == {asyncio.get_running_loop()}

    asyncio.run(run())


def test_a_plan_that_is_cancelled_in_the_middle_of_a_step_is_closed_after_that_step():
    started, may_finish = threading.Event(), threading.Event()
    steps = []

    def plan():
        try:
            started.set()
            may_finish.wait(30)
            steps.append("finished its step")
            yield Pause(0)
            steps.append("took another step")
        finally:
            steps.append("closed")

    async def run():
        task = asyncio.create_task(AsyncTransport(http=None).run(plan()))
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        await asyncio.sleep(0)  # lets the task see its cancellation while the step is still running
        may_finish.set()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert steps == ["finished its step", "closed"]

    asyncio.run(run())
