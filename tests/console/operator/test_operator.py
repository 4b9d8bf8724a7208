"""The operator's pages, in real Chromium."""

from contextlib import closing

import pytest
from playwright.sync_api import expect

from tests.support import tasks
from tests.support.browser import MARKUP
from tests.support.server import ADMIN_KEY
from tunery.billing.archive.tables import ArchiveRow
from tunery.core.database import Database

pytestmark = pytest.mark.services


def test_an_operator_makes_a_tenant_whose_revoked_key_ends_its_sign_in(console, server, tenant):
    page = console.page
    tenant.sdk.jobs.pause(job := tasks.start(tenant))
    console.sign_in(ADMIN_KEY)
    console.fill({"Name": MARKUP})
    console.click("Create the tenant")
    key, row = console.field("New key").input_value(), page.get_by_role("row").nth(1)
    expect(row).to_contain_text(MARKUP)
    for button, status in [("Suspend", "suspended"), ("Resume", "active")]:
        console.click(button, row)
        expect(row).to_contain_text(status)
    console.fits()
    console.open("queue", "Queue")
    console.shows(job.id)
    console.fits()
    server.operator.pools.scale("test/long", max_replicas=1)
    console.open("pools", "Pools")
    console.click("Scale", page.get_by_role("row").filter(has_text="test/long"))
    console.fill({"Most replicas": "2"})
    console.click("Save")
    console.shows("0 to 2")
    console.fits()
    console.open("ledger", "Ledger")
    console.fill({"Month, in UTC": "2020-01"})
    console.click("Archive")
    expect(page.get_by_role("row").filter(has_text="2020-01")).to_contain_text("archived")
    console.fits()

    console.click("Sign out")
    expect(console.field("API key")).to_be_visible()
    console.sign_in(key)
    console.open("keys", "Keys")
    console.fill({"Name": MARKUP, "Model": tasks.MODEL})
    console.click("Create the key")
    assert server.client(console.field("New key").input_value()).get("/v1/keys").status_code == 403
    console.shows(MARKUP)
    console.click("Revoke", page.get_by_role("row").filter(has_text="Do everything"))
    console.shows("This key has been revoked", "Sign in")


@pytest.mark.long
def test_a_range_that_is_being_edited_follows_the_pool_and_outlives_a_reload(console, server):
    server.operator.pools.scale("test/long", min_replicas=0, max_replicas=1)
    console.sign_in(ADMIN_KEY)
    console.open("pools", "Pools")
    console.click("Scale", console.page.get_by_role("row").filter(has_text="test/long"))
    server.operator.pools.scale("test/long", max_replicas=3)
    expect(console.field("Most replicas")).to_have_value("3")
    console.fill({"Most replicas": "1"})
    console.page.reload()
    expect(console.field("Most replicas")).to_have_value("1")
    with console.page.expect_response(lambda reply: reply.request.method == "PATCH") as saved:
        console.click("Save")
    assert saved.value.ok and saved.value.request.post_data_json == {"max_replicas": 1}


@pytest.mark.long
def test_the_ledger_names_the_tenants_that_a_month_waits_for(console, server):
    tenant = server.tenant(MARKUP)
    reasons = {tenant.id: "A job is running.", "org-deleted": "The blob store failed."}
    with closing(Database(f"sqlite:///{server.folder}/tunery.db")) as db, db.write() as session:
        session.add(ArchiveRow(id="2019-01", status="waiting", waiting_for=reasons))
    console.sign_in(ADMIN_KEY)
    console.open("ledger", "Ledger")
    console.shows(f"{MARKUP} {tenant.id}: A job is running.", "org-deleted: The blob store failed.")
    console.fits()
