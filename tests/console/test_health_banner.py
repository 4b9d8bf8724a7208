"""The console's banner for a server that cannot bill."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP

pytestmark = pytest.mark.services


def test_the_console_shows_what_healthz_says_for_as_long_as_it_says_it(console, tenant):
    fault = {"status": "cannot_bill", "message": MARKUP}
    console.page.route("**/healthz?reachable=true", lambda route: route.fulfill(json=fault))
    console.sign_in(tenant.key)
    expect(console.page.locator("#health")).to_have_text(MARKUP)
    console.page.unroute_all()
    console.open("keys", "Keys")
    expect(console.page.locator("#health")).to_be_hidden()
