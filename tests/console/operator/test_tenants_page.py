"""The operator's Tenants page, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.charges import charge_on
from tests.support.server import ADMIN_KEY
from tunery.core.ids import new_id

pytestmark = pytest.mark.services


def row_of(console, text):
    return console.page.get_by_role("row").filter(has_text=text)


def named(server, name):
    return [tenant for tenant in server.operator.tenants.list() if tenant.name == name]


def create_and_lose_the_reply(console):
    name = new_id("team-")
    console.sign_in(ADMIN_KEY)
    console.page.route(re.compile("unique_name"), lambda route: (route.fetch(), route.abort()), times=1)
    console.fill({"Name": name})
    console.click("Create the tenant")
    console.shows("may or may not have been done")
    return name


def test_a_new_tenants_key_stays_while_one_limit_is_saved(console, server):
    name = new_id("team-")
    console.sign_in(ADMIN_KEY)
    console.fill({"Name": name})
    console.click("Create the tenant")
    key = console.field("New key").input_value()
    console.click("Limits", row_of(console, name))
    console.fill({"Requests a minute": "7"})
    server.operator.tenants.update(name, tokens_per_minute=99, monthly_cap_micros=0)
    expect(console.field("Tokens a minute")).to_have_value("99")
    expect(row_of(console, name)).to_contain_text("at cap")
    console.fits()
    with console.page.expect_request(lambda request: request.method == "PATCH") as sent:
        console.click("Save")
    assert sent.value.post_data_json == {"requests_per_minute": 7}
    expect(console.field("Requests a minute")).to_have_count(0)
    expect(console.field("New key")).to_have_value(key)

    console.click("Reissue key", row_of(console, name))
    console.shows("This key has been revoked")
    assert "that you have just made" in console.questions.pop()
    shown = [box.input_value() for box in console.field("New key").all()]
    assert [server.client(each).get("/v1/keys").status_code for each in shown] == [401, 200]


@pytest.mark.long
def test_a_namesake_is_warned_of_and_a_lost_reply_leaves_one_tenant_with_one_key(console, server):
    name = create_and_lose_the_reply(console)
    console.click("Create the tenant")
    live = server.client(console.field("New key").input_value()).get("/v1/keys?live=true").json()["data"]
    assert (len(live), len(named(server, name)), console.questions) == (1, 1, [])

    console.agrees = False
    console.fill({"Name": name})
    with console.page.expect_event("dialog"):
        console.click("Create the tenant")
    assert "already exists" in console.questions.pop() and len(named(server, name)) == 1
    console.agrees = True
    expect(console.page.locator("button[aria-busy]")).to_have_count(0)
    console.click("Create the tenant")
    expect(row_of(console, name)).to_have_count(2)


@pytest.mark.long
def test_a_tenant_is_renamed_and_deleted_and_errors_stand_at_their_fields(console, server):
    taken = new_id("team-")
    server.tenant(taken)
    tenant = server.tenant()
    charge_on(server, tenant.id, 4)
    console.sign_in(ADMIN_KEY)
    row = row_of(console, tenant.id)
    expect(row).to_contain_text("$4.00")
    console.click("Limits", row)
    console.fill({"Dedicated replicas": "99999"})
    console.click("Save")
    expect(console.problem("Dedicated replicas")).to_contain_text("at most 10000")

    console.click("Rename", row)
    console.fill({"New name": taken})
    console.click("Save")
    expect(row).to_contain_text(taken)
    assert "Give this tenant the same name?" in console.questions.pop()
    console.click("Delete", row)
    expect(row).to_have_count(0)
    assert f"Delete {taken} ({tenant.id}) for good?" in console.questions.pop()
    assert tenant.http.get("/v1/keys").status_code == 401 and len(named(server, taken)) == 1

    console.open("ledger", "Ledger")
    for month, problem in [("March", "written as in 2026-03"), ("2999-01", "can be archived from")]:
        console.fill({"Month, in UTC": month})
        console.click("Archive")
        expect(console.problem("Month, in UTC")).to_contain_text(problem)


@pytest.mark.long
def test_retrying_a_lost_creation_does_not_revoke_a_key_that_was_reissued_since(console, server):
    name = create_and_lose_the_reply(console)
    console.click("Reissue key", row_of(console, name))
    key = console.field("New key").input_value()
    console.click("Create the tenant")
    expect(console.field("New key")).to_have_count(2)
    assert server.client(key).get("/v1/keys").status_code == 200 and len(named(server, name)) == 1

    console.click("Limits", row_of(console, name))
    expect(console.field("Requests a minute")).to_be_visible()
    server.operator.tenants.delete(name)
    expect(console.field("Requests a minute")).to_have_count(0)
