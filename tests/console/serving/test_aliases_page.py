"""A change to an alias does what its dialog said, or is refused. In real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP
from tests.support.tasks import MODEL

pytestmark = pytest.mark.services

OTHER = "test/long"


@pytest.fixture
def aliases(console, tenant):
    """The tenant's aliases, with the page open on three versions of `live`, which differ in their canary's share."""
    for weight in (0.1, 0.2, 0.3):
        tenant.sdk.aliases.set("live", MODEL, canary=OTHER, canary_weight=weight)
    console.sign_in(tenant.key)
    console.open("aliases", "Aliases")
    return tenant.sdk.aliases


def shown_version(console):
    return console.page.locator("td[data-label=Version]").first


def test_a_rollback_whose_reply_was_lost_goes_back_once(console, aliases, lose_next_reply):
    lose_next_reply("/aliases/live/rollback")
    console.click("Roll back")
    console.shows("may or may not have been done")
    assert f"After: 80% to {MODEL}, and 20% to the canary {OTHER}" in console.questions[0]
    expect(shown_version(console)).to_have_text("4")
    with console.page.expect_response("**/rollback") as repeated:
        console.click("Roll back")
    assert repeated.value.ok and "got no answer" in console.questions[1]
    assert (aliases.get("live").version, aliases.get("live").canary.weight) == (4, 0.2)


@pytest.mark.parametrize("button", ["Roll back", pytest.param("Delete", marks=pytest.mark.long)])
def test_a_change_is_refused_if_the_alias_moves_while_its_dialog_is_open(console, aliases, button):
    def move_first(route):
        aliases.set("live", OTHER)
        route.fallback()

    console.page.route(lambda url: url.endswith("/rollback") or "expected_version" in url, move_first)
    console.click(button)
    console.shows("now at version 4, not 3")
    expect(shown_version(console)).to_have_text("4")
    assert aliases.get("live").model == OTHER


def test_moving_an_alias_keeps_its_canary_unless_asked(console, aliases, adapter):
    console.click("History")
    console.click("Move")
    console.fill({"Model": adapter})
    console.click("Point the alias")
    expect(console.page.locator("td[data-label=Version]")).to_have_text(["4", "4", "3", "2", "1"])
    assert "The canary is kept" in console.questions[0] and f"After: 70% to {adapter}" in console.questions[0]
    assert (aliases.get("live").model, aliases.get("live").canary.weight) == (adapter, 0.3)
    console.fits()
    expect(console.field("Alias")).to_have_value("")
    console.fill({"Alias": "live", "Model": adapter, "Canary": ""})
    console.click("Point the alias")
    expect(shown_version(console)).to_have_text("5")
    assert "The canary is removed" in console.questions[1] and aliases.get("live").canary is None


@pytest.mark.long
def test_a_dialog_says_when_only_the_share_of_the_canary_changes(console, aliases):
    console.fill({"Alias": "live", "Model": MODEL, "Canary": OTHER, "Canary's share, in percent": "50"})
    console.click("Point the alias")
    expect(shown_version(console)).to_have_text("4")
    assert console.questions[0].endswith("The canary's share changes.") and aliases.get("live").canary.weight == 0.5


@pytest.mark.long
def test_creating_an_alias_does_not_move_one_that_a_teammate_has_just_made(console, aliases):
    def create_first(route):
        if route.request.method == "PUT":
            aliases.set("new", OTHER)
        route.fallback()

    console.page.route("**/aliases/new", create_first)
    console.fill({"Alias": "new", "Model": MODEL})
    console.click("Point the alias")
    console.shows("already exists")
    expect(console.field("Alias")).to_have_value("new")
    assert aliases.get("new").model == OTHER


@pytest.mark.long
def test_deleting_warns_of_the_live_keys_that_are_limited_to_the_model(console, tenant, aliases, adapter):
    def limited_key(name, models):
        return tenant.http.post("/v1/keys", json={"name": name, "scope": "inference", "models": models}).json()["id"]

    limited_key(MARKUP, ["live", adapter])
    tenant.http.delete(f"/v1/keys/{limited_key('revoked', ['live'])}").raise_for_status()
    for path, title, emptied in [("aliases", "Aliases", "No aliases yet"), ("models", "Models", "No adapters yet")]:
        console.open(path, title)
        console.click("Delete")
        console.shows(emptied)
        assert "1 live key" in console.questions[-1] and MARKUP in console.questions[-1]
