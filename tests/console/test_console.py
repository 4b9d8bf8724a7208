"""Signing in and moving between pages, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP

pytestmark = pytest.mark.services

PAGES = ("Jobs", "Playground", "Models", "Aliases", "Deployments", "Evaluations", "Keys", "Usage")


def test_by_keyboard_a_new_team_signs_in_finds_empty_pages_and_signs_out(console, server):
    page, tenant = console.page, server.tenant(MARKUP)
    page.goto(f"{server.url}/console#/keys")
    for key, then in [("wrong", "not valid"), (f" {tenant.key} ", "New key")]:
        expect(console.field("API key")).to_be_focused()
        page.keyboard.press("Control+A")
        page.keyboard.type(f"{key}\n")
        console.shows(then)
    assert page.evaluate("[document.cookie, localStorage.length, sessionStorage.length]") == ["", 0, 0]
    page.reload()
    expect(page.locator("#bar")).to_contain_text(MARKUP)
    for title in PAGES:
        page.get_by_role("link", name=title.lower(), exact=True).press("Enter")
        expect(page.locator("h1")).to_have_text(title)
        expect(page.locator("main")).to_be_focused()
        assert title in ("Playground", "Keys") or page.locator(".empty").count() == 1
        console.fits()
    console.open("jobs/none", "This page could not be shown")
    console.shows("No job has the id")
    console.open("tenants", "No such page")
    console.click("Sign out")
    expect(console.field("API key")).to_be_visible()


def test_a_page_that_arrives_late_leaves_the_focus_in_the_bar(console, tenant):
    page, held = console.page, []
    console.sign_in(tenant.key)
    page.route("**/v1/keys*", lambda route: held.append(route))
    with page.expect_request("**/v1/keys*"):
        page.get_by_role("link", name="keys", exact=True).press("Enter")
    (link := page.get_by_role("link", name="usage", exact=True)).focus()
    held[0].continue_()
    expect(page.locator("h1")).to_have_text("Keys")
    expect(link).to_be_focused(timeout=1000)


def test_an_outage_is_announced_and_ridden_out(console, tenant):
    console.sign_in(tenant.key)
    console.shows("No jobs yet")
    console.page.context.set_offline(True)
    console.click("Sign out")
    console.shows("You are still signed in")
    expect(console.page.locator("#outage")).to_have_text(re.compile("did not answer"))
    job = tasks.start(tenant)
    console.page.context.set_offline(False)
    console.shows(job.id)
    expect(console.page.locator("#outage")).to_be_hidden()
