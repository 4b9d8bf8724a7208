"""Setting up payment, from the console through the stand-in for Stripe and back, in real Chromium."""

import pytest
from playwright.sync_api import expect

from tests.support import stripe as stand_in
from tests.support.browser import Console
from tests.support.server import Server

pytestmark = pytest.mark.services


def test_a_tenant_subscribes_and_comes_back_to_the_console(browser, tmp_path):
    with (
        stand_in.running() as stripe,
        Server(tmp_path, **stripe.settings) as server,
        browser.new_context() as context,
    ):
        # To the browser, localhost is another site, so the sign-in must survive a return from one.
        stripe.pages_url = stripe.url.replace("127.0.0.1", "localhost") + "/pages"
        server.admin.post("/v1/admin/stripe/setup").raise_for_status()
        tenant = server.tenant()
        tenant.http.post("/v1/billing/checkout", headers={"Origin": server.url}).raise_for_status()
        (programs,) = stripe.all("checkout.session")
        assert programs["success_url"] == stripe.settings["stripe_return_url"]
        console = Console(context, server.url)
        page = console.page
        console.sign_in(tenant.key)
        console.open("usage", "Usage")

        stripe.down = True
        console.click("Set up payment")
        expect(page.get_by_role("alert")).to_contain_text("Stripe")
        stripe.down = False
        console.click("Set up payment")
        page.get_by_role("link", name="Back").click()
        console.click("Set up payment")
        console.click("Subscribe")
        expect(page).to_have_url(f"{server.url}/console#/usage")
        console.shows("Set up payment")  # Stripe's webhook comes after the user does
        stripe.deliver(tenant.http)
        console.shows("active", "Manage payment")
        assert [session["status"] for session in stripe.all("checkout.session")] == ["complete", "expired"]

        (subscription,) = stripe.all("subscription")
        console.click("Manage payment")
        stripe.fail_payment(subscription)
        stripe.deliver(tenant.http)
        page.get_by_role("link", name="Back").click()
        console.shows("past due", "A payment has failed")
        console.fits()
    assert [fault for fault in console.faults if not getattr(fault, "url", "").startswith(stripe.pages_url)] == []
    assert stripe.invalid == []
