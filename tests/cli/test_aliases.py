"""Aliases from the CLI and the SDK: expected versions, lost replies and canaries."""

import warnings

import httpx
import pytest

from tests.support import tiny
from tests.support.tasks import MODEL
from tunery import APIError
from tunery.sdk.transport import http

OTHER = "test/long"


@pytest.fixture
def lose_rollback_replies(tenant, monkeypatch):
    """Give the alias `live` three versions, and return a function that loses the next so many rollbacks' replies."""
    for weight in (0.1, 0.2, 0.3):
        tenant.sdk.aliases.set("live", MODEL, canary=OTHER, canary_weight=weight)
    send = httpx.Client.send
    delay_after = http.Exchange.delay_after
    losses = []

    def send_and_lose(client, request, **options):
        reply = send(client, request, **options)
        if request.url.path.endswith("/rollback") and losses:
            raise losses.pop()
        return reply

    monkeypatch.setattr(httpx.Client, "send", send_and_lose)
    monkeypatch.setattr(http.Exchange, "delay_after", lambda *arguments: 0 * delay_after(*arguments))
    return lambda number: losses.extend([httpx.ReadError("lost")] * number)


def test_the_sdk_retries_a_rollback_and_goes_back_once(tenant, lose_rollback_replies):
    lose_rollback_replies(2)
    assert tenant.sdk.aliases.rollback("live") == tenant.sdk.aliases.get("live")
    assert tenant.sdk.aliases.get("live").canary.weight == 0.2


@pytest.mark.services
def test_the_cli_says_how_to_retry_a_rollback_that_got_no_reply(tunery, tenant, lose_rollback_replies):
    lose_rollback_replies(http.MAX_TRIES)
    advice = tunery("aliases", "rollback", "live", code=4).stderr.splitlines()[0]
    assert "now at version 4, not 3" in tunery(*advice.partition("run: tunery ")[2].split(), code=1).stderr
    assert tenant.sdk.aliases.get("live").canary.weight == 0.2


@pytest.mark.services
def test_each_command_takes_an_expected_version(tunery):
    tunery("aliases", "set", "live", MODEL, "--expected-version", 0)
    assert "already exists" in tunery("aliases", "set", "live", OTHER, "--expected-version", 0, code=1).stderr
    tunery("aliases", "set", "live", OTHER, "--expected-version", 1)
    assert MODEL in tunery("aliases", "rollback", "live", "--expected-version", 2).stdout
    assert tunery("aliases", "list").stdout.split()[:5] == ["Alias", "Version", "Since", "Model", "Canary"]
    assert "version 3, not 2" in tunery("aliases", "delete", "live", "--expected-version", 2, code=1).stderr
    tunery("aliases", "delete", "live", "--expected-version", 3)


@pytest.mark.services
def test_a_canary_is_kept_on_request_and_never_removed_in_silence(tunery, tenant, tiny_entry, tmp_path):
    aliases = tenant.sdk.aliases
    canary = tenant.sdk.adapters.upload(MODEL, tiny.save_adapter(tiny_entry, tmp_path / "adapter")).model
    aliases.set("live", MODEL, canary=canary, canary_weight=0.25)
    assert f"25% to {canary}" in tunery("aliases", "set", "live", OTHER, "--keep-canary").stdout
    advice = tunery("aliases", "set", "live", MODEL).stderr
    assert f"25% to {canary}" in tunery(*advice.partition("run: tunery ")[2].split()).stdout
    with pytest.warns(UserWarning, match="removed its canary"):
        assert aliases.set("live", OTHER).removed_canary.weight == 0.25
    with warnings.catch_warnings(action="error", category=UserWarning):
        for model, keep_canary in [(OTHER, False), (canary, None), (canary, True)]:
            aliases.rollback("live")
            assert aliases.set("live", model, keep_canary=keep_canary).canary is None
    with pytest.raises(APIError) as refusal:
        aliases.set("live", MODEL, canary="gone")
    assert refusal.value.param == "canary.model"
