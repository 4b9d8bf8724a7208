"""One tenant's receivers that never answer do not delay another tenant's events."""

import threading

from tests.support import outside as listeners
from tests.support.server import eventually
from tunery.accounts.webhooks import reconciler
from tunery.accounts.webhooks.service import MAX_WEBHOOKS


def send_tests(client, url, webhooks):
    for _ in range(webhooks):
        webhook = client.post("/v1/webhooks", json={"url": url}).raise_for_status().json()
        client.post(f"/v1/webhooks/{webhook['id']}/test").raise_for_status()


def test_an_event_arrives_while_all_of_another_tenants_webhooks_hang(stage, monkeypatch):
    monkeypatch.setattr(reconciler, "TIMEOUT_SECONDS", 300)
    finish = threading.Event()
    with listeners.running() as hanging, listeners.running() as prompt:
        hanging.answer = lambda _: (finish.wait(300), (204, None))[1]
        prompt.answer = lambda _: (204, None)
        stage.platform.settings.allowed_destinations = f"{hanging.url} {prompt.url}"
        send_tests(stage.tenant(), hanging.url, MAX_WEBHOOKS)
        with reconciler.sending(stage.platform):
            try:
                eventually(lambda: len(hanging.requests) == reconciler.SENDERS_PER_TENANT)
                send_tests(stage.tenant(), prompt.url, 1)
                eventually(lambda: prompt.requests)
                assert len(hanging.requests) == reconciler.SENDERS_PER_TENANT
            finally:
                finish.set()
            eventually(lambda: len(hanging.requests) == MAX_WEBHOOKS)
