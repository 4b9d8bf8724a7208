"""The console's Keys page, in real Chromium."""

import re
import time
from datetime import datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP
from tests.support.charges import charge_on

pytestmark = pytest.mark.services


@pytest.fixture
def tenant(server, console):
    """A tenant on its Keys page. These tests may revoke its key, so it does not clean up after itself."""
    tenant = server.tenant()
    console.sign_in(tenant.key)
    console.open("keys", "Keys")
    return tenant


def row_of(console, name):
    return console.page.get_by_role("row").filter(has_text=name)


def create(console, values):
    console.fill(values)
    console.click("Create the key")
    expect(console.field("Name")).to_have_value("")
    return console.field("New key").last.input_value()


def test_new_keys_stay_on_show_until_they_are_dismissed(console, server, tenant):
    page = console.page
    shown = console.field("New key")
    typed = {"Name": MARKUP, "Model": tasks.MODEL, "Monthly cap in dollars": "5"}
    secrets = [create(console, typed | {"Permissions": scope}) for scope in ("read", "train")]
    assert "already have a live key called" in console.questions.pop()
    console.click("Create the key")
    console.shows("Only read", "Train and evaluate")
    console.fits()
    expect(row_of(console, "Only read").get_by_role("button")).to_have_text(["Revoke"])
    made = [(key.scope, key.models, key.monthly_cap_micros) for key in tenant.sdk.keys.list()]
    assert made == [("train", None, 5_000_000), ("read", None, None), ("full", None, None)]

    console.open("usage", "Usage")
    console.agrees = False
    console.click("Sign out")
    assert "A new key is still on show" in console.questions.pop()
    with page.expect_event("dialog", lambda dialog: dialog.type == "beforeunload"):
        page.evaluate("setTimeout(() => location.reload())")
    assert [box.input_value() for box in shown.all()] == secrets
    assert secrets[0] not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")

    console.click("Dismiss")
    tenant.sdk.keys.revoke(tenant.key_id)
    expect(console.field("API key")).to_be_visible()
    expect(shown).to_have_value(secrets[1])


@pytest.mark.long
def test_a_retry_after_a_lost_reply_makes_no_second_key(console, server, tenant):
    console.page.route(re.compile(r"/v1/keys\?unique"), lambda route: (route.fetch(), route.abort()), times=1)
    console.fill({"Name": "Shop", "Days until it expires": "3"})
    console.click("Create the key")
    console.shows("may or may not have been done")
    time.sleep(1)  # so that three days from now is another time
    secret = create(console, {})
    assert server.client(secret).get("/v1/models").is_success
    assert (len(tenant.sdk.keys.list()), console.questions) == (2, [])


def test_revoking_the_last_full_key_is_warned_of_whatever_the_page_shows(console, tenant):
    spare = tenant.sdk.keys.create("spare")
    for number in range(25):
        tenant.sdk.keys.create(f"customer {number}", scope="inference")
    newest = tenant.sdk.keys.create("newest")
    console.agrees = False
    with console.page.expect_event("dialog"):
        console.click("Revoke", row_of(console, "newest"))
    assert console.questions.pop().endswith("schedules that it started go on, and are still billed.")

    for key in (spare, newest):
        tenant.sdk.keys.revoke(key.id)
    console.click("Show more")
    own = row_of(console, "You signed in with it")
    with console.page.expect_event("dialog"):
        console.click("Revoke", own)
    assert "This is your last full key" in console.questions.pop()

    brief = tenant.sdk.keys.create("brief", expires_at=datetime.now() + timedelta(days=1))
    console.page.route(re.compile("unless_last"), lambda route: (tenant.sdk.keys.revoke(brief.id), route.continue_()))
    console.agrees = True
    console.click("Revoke", own)
    console.shows("last live full key, so it was not revoked")
    assert "Your other full keys expire by" in console.questions.pop()


@pytest.mark.long
def test_a_key_at_a_cap_says_so_and_its_cap_can_be_changed(console, server, tenant):
    key = tenant.sdk.keys.create("Shop", scope="inference", monthly_cap_micros=2_000_000)
    charge_on(server, tenant.id, 3, key.id)
    row = row_of(console, "Shop")
    expect(row).to_contain_text(re.compile(r"at cap.*\$3\.00.*\$2\.00"))
    console.click("Change cap", row)
    console.fill({"New monthly cap in dollars": "7.5"})
    console.page.reload()
    expect(console.field("New monthly cap in dollars")).to_have_value("7.5")
    console.fits()
    console.click("Save")
    expect(row).to_contain_text(re.compile(r"active.*\$7\.50"))

    server.operator.tenants.update(tenant.id, monthly_cap_micros=1_000_000)
    expect(row).to_contain_text("account at cap")
    row.get_by_role("link", name="See the account's cap").click()
    console.shows("reached its monthly cap of $1.00")
