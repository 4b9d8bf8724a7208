"""The Endpoints page, in real Chromium."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.services


def key_sent(tenant, outside, endpoint):
    outside.answer = lambda _: (200, {"score": 1})
    tenant.sdk.graders.run({"type": "http", "endpoint": endpoint}, "an answer")
    return outside.requests[-1]["key"]


def test_a_key_is_never_shown_kept_in_a_draft_or_wiped_by_another_edit(console, tenant, outside):
    page = console.page
    console.sign_in(tenant.key)
    console.open("endpoints", "Endpoints")
    console.fill({"Name": "outside", "URL": "not a URL", "API key": "sk-typed"})
    assert "sk-typed" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    console.click("Save the endpoint")
    expect(console.problem("URL")).to_contain_text("not a destination that the operator allows")
    console.fill({"URL": outside.url})
    console.click("Save the endpoint")
    expect(console.problem("Name")).to_contain_text("there is an endpoint named outside already")
    assert key_sent(tenant, outside, "outside") == "Bearer sk-secret"
    console.fill({"Name": "judge"})
    console.click("Save the endpoint")
    expect(console.field("API key")).to_have_value("")
    assert key_sent(tenant, outside, "judge") == "Bearer sk-typed"

    row = page.get_by_role("row").filter(has_text="judge")
    console.click("Change", row)
    console.fill({"New URL": f"{outside.url}/next"})
    page.reload()
    console.click("Save the changes")
    expect(console.problem("New API key")).to_contain_text("type the key for the new URL")
    console.fits()
    console.fill({"New API key": "sk-again"})
    console.click("Save the changes")
    expect(row).to_contain_text("/next")
    assert key_sent(tenant, outside, "judge") == "Bearer sk-again" and "sk-" not in page.content()
    console.click("Delete", row)
    expect(row).to_have_count(0)


@pytest.mark.long
def test_a_stale_page_does_not_wipe_a_key_that_was_saved_meanwhile(console, tenant, outside):
    tenant.sdk.endpoints.set("outside", outside.url)
    console.sign_in(tenant.key)
    console.open("endpoints", "Endpoints")
    console.click("Change")
    console.fill({"New URL": f"{outside.url}/next"})

    def save_a_key_first(route):
        tenant.sdk.endpoints.set("outside", outside.url, api_key="sk-meanwhile")
        route.continue_()

    console.page.route("**/v1/endpoints/outside", save_a_key_first)
    console.click("Save the changes")
    console.shows("was changed meanwhile", "Remove the saved key")
    assert key_sent(tenant, outside, "outside") == "Bearer sk-meanwhile"
