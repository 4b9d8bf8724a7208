"""The console's Usage page, in real Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP
from tests.support.charges import charge_on
from tunery.billing import months

pytestmark = pytest.mark.services


def test_namesakes_have_totals_of_their_own(console, server, tenant):
    first, second = (tenant.sdk.keys.create(MARKUP, scope="inference") for _ in range(2))
    for dollars, key, model in [(1, first, "a"), (3, first, "b"), (5, second, "a")]:
        charge_on(server, tenant.id, dollars, key.id, model)
    console.sign_in(tenant.key)
    console.open("keys", "Keys")
    console.page.get_by_role("link", name="$4.00").click()
    for key, total in [(first, "$4.00"), (second, "$5.00")]:
        row = console.page.get_by_role("row").filter(has_text=key.id)
        expect(row).to_have_text(f"{MARKUP} …{key.ends_with}{key.id}{total}")
    console.fits()
    with console.page.expect_download() as download:
        console.click("Download totals")
    assert [line.split(",")[-1] for line in download.value.path().read_text().splitlines()[1:]] == [
        "5.000000",
        "4.000000",
    ]


@pytest.mark.long
def test_the_page_has_one_total_and_no_rows_of_another_month(console, server, tenant):
    page = console.page
    earlier = months.bounds(months.this_month())[0] - 1
    charge_on(server, tenant.id, 7, model="earlier-model", at=earlier)
    charge_on(server, tenant.id, 1, model="later-model")
    console.sign_in(tenant.key)
    console.open("usage", "Usage")

    before_the_charge = tenant.http.get("/v1/billing").json()
    page.route("**/v1/billing", lambda route: route.fulfill(json=before_the_charge))
    charge_on(server, tenant.id, 1, model="later-model")
    expect(page.locator(".total")).to_have_text("Total: $2.00")
    assert page.locator(".headlines dd").first.inner_text() == "$2.00"

    page.route(re.compile("/v1/usage"), lambda route: route.abort())
    console.fill({"Month, in UTC": months.month_of(earlier)})
    expect(page.locator("#outage")).to_contain_text("did not answer")
    expect(page.locator("main")).not_to_contain_text("later-model")
    page.unroute(re.compile("/v1/usage"))
    console.shows("earlier-model", "Total: $7.00")
    page.reload()
    console.shows("earlier-model")


@pytest.mark.long
def test_the_caps_field_follows_the_server_until_it_is_edited(console, tenant):
    console.sign_in(tenant.key)
    console.open("usage", "Usage")
    tenant.sdk.billing.set_cap(5_000_000)
    expect(console.field("Dollars")).to_have_value("5")
    console.fill({"Dollars": "8"})
    tenant.sdk.billing.set_cap(6_000_000)
    console.shows("$6.00")
    console.click("Set the cap")
    console.shows("$8.00")
