"""Against Stripe itself, in test mode. It leaves a customer, and what `setup` makes, in the account."""

import os
import time
from dataclasses import replace
from functools import partial

import pytest

from tests.support.server import eventually
from tunery.accounts import tenants
from tunery.billing import ledger, months
from tunery.billing.stripe import client, comparison, export, setup, subscriptions
from tunery.billing.stripe.tables import CustomerRow
from tunery.core import leases
from tunery.core.settings import Settings

KEY = os.environ.get("STRIPE_TEST_KEY", "")


@pytest.mark.skipif(not KEY, reason="set STRIPE_TEST_KEY to a test-mode key")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("database_url", ["sqlite:///stripe.db"])
def test_in_stripes_test_mode_usage_and_a_credit_arrive_and_reconcile(tmp_path, monkeypatch, request, database_url):
    assert "_test_" in KEY
    monkeypatch.chdir(tmp_path)
    given = {"stripe_key": KEY, "stripe_webhook_secrets": "whsec_unused", "stripe_return_url": "https://example.com"}
    platform = replace(request.getfixturevalue("platform"), settings=Settings(data_dir=tmp_path, **given))
    setup.set_up(platform.settings)
    assert not any(each.created for each in setup.set_up(platform.settings).data)
    tenant_id, stripe = tenants.create_tenant(platform, "Tunery's test", None).id, client.connect(platform.settings)
    assert subscriptions.checkout(platform, tenant_id).url.startswith("https://")
    with platform.db.read() as session:
        customer_id = subscriptions.customer_of(session, tenant_id).id
    # Checkout needs a person, so the subscription is made directly.
    card = stripe.v1.payment_methods.attach("pm_card_visa", {"customer": customer_id})
    items = [{"price": price} for price in setup.price_ids(stripe)]
    subscription = stripe.v1.subscriptions.create(
        {
            "customer": customer_id,
            "items": items,
            "default_payment_method": card.id,
            "metadata": {subscriptions.MARK: tenant_id},
        }
    )
    request.addfinalizer(partial(stripe.v1.subscriptions.cancel, subscription.id))
    time.sleep(2)
    with platform.db.write() as session:
        used = [("output_tokens", 1234), ("adjustments", -20_000)]
        ledger.append(session, [ledger.Charge(tenant_id, meter, "a", n, 1_000_000, "") for meter, n in used])
    while lease := leases.claim(platform.db, CustomerRow):
        leases.release(lease, export.step(platform, lease))

    def report():
        time.sleep(10)
        return comparison.reconcile(platform, months.this_month(), tenant_id)

    eventually(lambda: not report().differences, 800, "agreement with Stripe")
    assert [each.stripe_micros for each in report().totals] == [1234, -20_000]
    assert subscriptions.portal(platform, tenant_id).url.startswith("https://")
