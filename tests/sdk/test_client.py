import asyncio
import subprocess
import sys

import httpx
import pytest

from tests.support import tasks
from tunery import APIError, AsyncTunery, JobFailedError, Tunery, TuneryError, UnreachableError
from tunery.schemas.hyperparameters import Hyperparameters
from tunery.sdk import transport
from tunery.sdk.helpers.progress import curve, plain
from tunery.sdk.jobs import HyperparameterOptions


def length(sample, item):
    return len(sample["output_text"])


def test_the_async_client_goes_from_rows_and_a_function_to_an_answer(server, tenant, tmp_path):
    async def run():
        async with AsyncTunery(base_url=f"{server.url}/v1/", api_key=tenant.key) as client:
            job = await client.jobs.create(
                model=tasks.MODEL, data=tasks.rows(3), grader=length, max_steps=2, **tasks.QUICK
            )
            seen = []
            job = await client.jobs.wait(job, on_event=seen.append)
            assert seen == await client.jobs.events(job.id)
            options = {"max_tokens": 6, "temperature": 0}
            pieces = [piece async for piece in client.stream_chat(job.fine_tuned_model, "hi", **options)]
            assert "".join(pieces) == (await client.chat(job.fine_tuned_model, "hi", **options)).text
            folder = await client.adapters.download(job.fine_tuned_model, tmp_path / "adapter")
            assert sorted(file.name for file in folder.iterdir()) == [
                "adapter_config.json",
                "adapter_model.safetensors",
            ]
            with pytest.raises(TuneryError, match="exists"):
                await client.adapters.download(job.fine_tuned_model, folder)
            with pytest.raises(APIError, match="No job"):
                await client.jobs.get("..")

    asyncio.run(run())


def test_lists_follow_pages(tenant):
    ids = [tenant.sdk.files.upload([{"n": n}]).id for n in range(105)]
    assert [file.id for file in tenant.sdk.files.list()] == ids[::-1]
    assert len(tenant.sdk.files.list(limit=101)) == 101


def test_a_refused_job_leaves_no_upload_behind(tenant):
    with pytest.raises(APIError) as refusal:
        tasks.start(tenant, validation=tasks.rows(1), lora_rank=0)
    assert (refusal.value.status, refusal.value.param) == (400, "method.reinforcement.hyperparameters.lora_rank")
    assert tenant.sdk.files.list() == []


def test_waiting_can_time_out_and_reports_a_cancel(tenant):
    job = tasks.start(tenant)
    with pytest.raises(TimeoutError):
        tenant.sdk.jobs.wait(job, timeout=0)
    tenant.sdk.jobs.cancel(job)
    with pytest.raises(JobFailedError, match="was cancelled"):
        tenant.sdk.jobs.wait(job)


def test_a_create_whose_reply_is_lost_is_repeated_harmlessly_and_a_chat_is_not(tenant, monkeypatch):
    send, sent = httpx.Client.send, []

    def lose_first_reply(client, request, **options):
        response = send(client, request, **options)
        sent.append(request.url.path)
        if sent.count(request.url.path) == 1:
            raise httpx.ReadError("lost")
        return response

    with monkeypatch.context() as patch:
        patch.setattr(httpx.Client, "send", lose_first_reply)
        tasks.start(tenant)
        with pytest.raises(UnreachableError):
            tenant.sdk.chat(tasks.MODEL, "hi", max_tokens=1)
    assert (len(sent), len(tenant.sdk.jobs.list()), len(tenant.sdk.files.list())) == (5, 1, 1)
    assert tenant.used("output_tokens") == 1


def test_settings_come_from_the_environment(server, tenant, monkeypatch):
    with pytest.raises(TuneryError, match="TUNERY_API_KEY"):
        Tunery()
    monkeypatch.setenv("TUNERY_BASE_URL", server.url)
    monkeypatch.setenv("TUNERY_API_KEY", f"{tenant.key}\n")
    assert Tunery().models.get(tasks.MODEL).context_length == 256
    assert transport.client_options("http://h/v1", "k", 1)["base_url"] == "http://h/v1"


def test_the_typed_options_are_the_servers_hyperparameters():
    only_for_openai = {"compute_multiplier", "eval_samples", "reasoning_effort"}
    assert set(HyperparameterOptions.__annotations__) == set(Hyperparameters.model_fields) - only_for_openai


@pytest.mark.parametrize(
    ("module", "absent"), [("tunery.cli.main", {"torch", "fastapi", "sqlalchemy"}), ("tunery.api.server", {"torch"})]
)
def test_heavy_modules_are_not_imported(module, absent):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True)
    assert not absent & set(loaded.split())


def test_the_curve_fits_any_rewards_and_any_length():
    assert curve([0, 0.5, 1], 3)[0::5] == ["     1 │    ██", "     0 │▁▁████"]
    assert max(map(len, curve([-5.0, 70.0] * 5000, 10_000))) <= 68


def test_others_text_cannot_drive_the_terminal():
    assert plain("[red]a\x1b[2J\r\nb").plain == "[red]a\ufffd[2J\ufffd\nb"
