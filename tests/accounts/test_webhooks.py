"""Webhooks, sent only to this test's own listeners."""

from functools import partial

import openai
import pytest

from tests.support import outside as listeners
from tunery.accounts.webhooks import reconciler as webhook_reconciler
from tunery.accounts.webhooks.tables import WebhookRow
from tunery.billing.adjustments import adjust
from tunery.core import leases
from tunery.core.settings import DAY
from tunery.operations.spending_alerts import send_spending_alerts
from tunery.schemas.billing import AdjustmentRequest
from tunery.trainer_jobs.review import revisions


@pytest.fixture
def receiver():
    with listeners.running() as receiver:
        receiver.answer = lambda _: (204, None)
        yield receiver


@pytest.fixture
def client(stage, receiver):
    stage.platform.settings.allowed_destinations = receiver.url
    return stage.tenant()


def add(client, url, **options):
    return client.post("/v1/webhooks", json={"url": url, **options})


def send(stage):
    while leases.step_once(stage.platform.db, WebhookRow, partial(webhook_reconciler.step, stage.platform)):
        pass


def states(client, webhook):
    listed = client.get(f"/v1/webhooks/{webhook['id']}/deliveries").json()["data"]
    return [(it["status"], it["tries"], it["error"]) for it in listed]


def test_the_stock_client_verifies_ends_pauses_alarms_and_thresholds(stage, client, receiver):
    secret = add(client, f"{receiver.url}/all").json()["secret"]
    add(client, f"{receiver.url}/some", events=["fine_tuning.job.failed"])
    add(stage.tenant(), f"{receiver.url}/another")
    client.patch("/v1/billing", json={"monthly_cap_micros": 1000})
    job = stage.admit(stage.submit(client, review_every=9))
    for step in range(1, 10):
        stage.report(job, step, train_samples=8, train_groups=1, train_grader_errors=8, completion_tokens_mean=1)
    stage.observe_seconds(job, 8)
    stage.checkpoint(job, 9), stage.pause(job)
    send_spending_alerts(stage.platform), send_spending_alerts(stage.platform)
    revisions.request_resume(stage.platform, stage.job(job).tenant_id, job, None)
    stage.reconcile(), stage.finish(job)
    stage.workload(failing := stage.admit(stage.submit(client))).post(
        "result", json={"error": {"code": "a", "message": "b"}}
    )
    stage.reconcile(), send(stage)
    stock, of_all = (
        openai.OpenAI(api_key="unused", webhook_secret=secret),
        [it for it in receiver.raw if it[0] == "/v1/all"],
    )
    events = [stock.webhooks.unwrap(body, headers) for _, body, headers in of_all]
    kinds = ["alarm", "paused", "threshold", "succeeded", "failed"]
    assert [event.type.rpartition(".")[2] for event in events] == kinds
    assert isinstance(events[3], openai.types.webhooks.FineTuningJobSucceededWebhookEvent) and events[3].data.id == job
    assert (events[0].data.alarm, events[1].data.paused_for, events[2].data.percent) == ("grader_errors", "review", 80)
    assert [it["data"]["id"] for it in receiver.requests if it["path"] != "/v1/all"] == [failing]
    with pytest.raises(openai.InvalidWebhookSignatureError):
        stock.webhooks.unwrap(of_all[0][1] + b" ", of_all[0][2])


def test_a_threshold_is_sent_once_for_each_share_of_each_limit(stage, client, receiver):
    add(client, receiver.url, events=["spending.threshold"])
    job = stage.admit(stage.submit(client))
    client.patch(f"/v1/keys/{stage.job(job).key_id}", json={"monthly_cap_micros": 2000})
    client.patch(f"/v1/fine_tuning/jobs/{job}", json={"budget_micros": 1000})
    for step, seconds in enumerate([4, 5, 6, 10], start=1):
        (
            stage.observe_seconds(job, seconds),
            stage.checkpoint(job, step),
            send_spending_alerts(stage.platform),
            send(stage),
        )
    told = [(it["data"]["scope"], it["data"]["percent"], it["data"]["spent_micros"]) for it in receiver.requests]
    assert told == [("job", 50, 500), ("key", 50, 1000), ("job", 100, 1000)]


def test_a_lowered_cap_is_announced_and_falling_spending_is_not(stage, client, receiver):
    add(client, receiver.url, events=["spending.threshold"])
    stage.observe_seconds(job := stage.admit(stage.submit(client)), 10), stage.checkpoint(job, 1)
    for cap in (2000, 1000):
        client.patch("/v1/billing", json={"monthly_cap_micros": cap}), send_spending_alerts(stage.platform), send(stage)
    for micros in (-100, -300, 400):
        adjust(stage.platform, stage.job(job).tenant_id, AdjustmentRequest(amount_micros=micros, reason="a"), None)
        send_spending_alerts(stage.platform), send(stage)
    told = [(it["data"]["percent"], it["data"]["limit_micros"]) for it in receiver.requests]
    assert told == [(50, 2000), (100, 1000), (100, 1000)]


def test_a_failure_is_tried_again_under_the_same_id_and_given_up_in_the_end(clock, stage, client, receiver):
    webhook = add(client, receiver.url).json()
    receiver.answer = lambda _: (500, None)
    client.post(f"/v1/webhooks/{webhook['id']}/test")
    send(stage), send(stage)
    assert states(client, webhook) == [("pending", 1, "It answered 500.")]
    for _ in range(12):
        clock.now += DAY
        send(stage)
    assert len({headers["webhook-id"] for *_, headers in receiver.raw}) == 1
    client.post(f"/v1/webhooks/{webhook['id']}/test")
    send(stage)
    receiver.answer, clock.now = lambda _: (200, None), clock.now + 5
    send(stage)
    assert states(client, webhook) == [("delivered", 2, None), ("failed", 11, "It answered 500.")]


def test_nothing_reaches_a_destination_that_the_operator_has_not_allowed(clock, stage, client, receiver):
    with listeners.running() as other:
        host = other.root.removeprefix("http://")
        for url in (other.url, f"{receiver.root}/other", f"{receiver.url}/../other", f"{receiver.root}@{host}/v1"):
            assert add(client, url).json()["error"]["code"] == "destination_not_allowed"
        webhook = add(client, receiver.url).json()
        receiver.answer = lambda _: (307, None, ("Location", other.url))
        client.post(f"/v1/webhooks/{webhook['id']}/test")
        send(stage)
        stage.platform.settings.allowed_destinations, clock.now = None, clock.now + 5
        send(stage)
        assert (len(receiver.requests), other.requests) == (1, [])
        assert "not a destination" in states(client, webhook)[0][2]
