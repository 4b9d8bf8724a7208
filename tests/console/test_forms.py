"""What every form does: it keeps a draft, and shows an error under its field. In real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP

pytestmark = pytest.mark.services


def test_a_draft_survives_a_reload_another_page_and_an_ended_sign_in_and_is_only_its_tenants(console, server, tenant):
    page, name = console.page, console.field("Name")
    console.sign_in(tenant.key)
    console.open("keys", "Keys")
    console.fill({"Name": MARKUP})
    page.reload()
    expect(name).to_have_value(MARKUP)
    console.open("storage", "Storage")
    page.go_back()
    expect(name).to_have_value(MARKUP)
    for key, draft in [(server.tenant().key, ""), (tenant.key, MARKUP)]:
        page.context.clear_cookies()
        console.click("Create the key") if key != tenant.key else page.reload()
        console.fill({"API key": key})
        console.click("Sign in")
        expect(name).to_have_value(draft)
    console.click("Discard it")
    expect(name).to_have_value("")
    assert page.evaluate("localStorage.length + sessionStorage.length") == 0


def test_signing_out_asks_before_it_deletes_the_drafts(console, tenant):
    console.sign_in(tenant.key)
    console.open("keys", "Keys")
    console.fill({"Name": "unsent"})
    console.agrees = False
    console.click("Sign out")
    assert "discards what you have typed" in console.questions[0]
    console.agrees = True
    console.click("Sign out")
    expect(console.field("API key")).to_be_visible()
    assert console.page.evaluate("localStorage.length + sessionStorage.length") == 0


def test_an_error_stands_under_its_field_until_the_field_changes(console, tenant):
    console.sign_in(tenant.key)
    console.open("keys", "Keys")
    console.fill({"Name": "bell\x07"})
    console.click("Create the key")
    expect(console.problem("Name")).to_have_text("Name: must be one line, without control characters")
    expect(console.field("Name")).to_be_focused()
    expect(console.field("Name")).to_have_accessible_description("Name: must be one line, without control characters")
    console.fill({"Name": "bell"})
    expect(console.page.locator(".problem")).to_have_count(0)


def test_only_a_score_of_zero_reads_as_zero(console, tenant):
    console.sign_in(tenant.key)
    scores = {0: "0.00", 0.5: "0.50", 0.05: "0.05", 0.0999: "0.10", 0.034: "0.034", -0.002: "-0.002", 3e-7: "3.0e-7"}
    write = "async (values) => values.map((await import('/console/lib/format.js')).score)"
    assert console.page.evaluate(write, list(scores)) == list(scores.values())


def test_a_form_that_is_sent_again_after_a_lost_reply_and_a_reload_makes_one_object(console, tenant):
    def lose_the_reply(route):
        route.fetch()
        route.abort()

    console.sign_in(tenant.key)
    console.open("keys", "Keys")
    console.fill({"Name": "once"})
    console.page.route("**/v1/keys?unique_name*", lose_the_reply, times=1)
    console.click("Create the key")
    console.shows("may or may not have been done")
    console.page.reload()
    console.click("Create the key")
    expect(console.field("New key")).to_be_visible()
    assert [key.name for key in tenant.sdk.keys.list()].count("once") == 1
