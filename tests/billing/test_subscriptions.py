"""Setting Stripe up, subscribing, and what follows from its webhooks."""

import itertools
import time

import pytest
import stripe as sdk

from tests.support import stripe as stand_in
from tests.support import tasks
from tests.support.stripe_params import InvalidError, parse
from tunery.billing.stripe.tables import CustomerRow
from tunery.core.settings import DAY, HOUR


def test_setup_makes_five_meters_that_count_money_and_is_safe_to_repeat(shop, stripe):
    before = dict(stripe.objects)
    stripe.all("billing.meter")[0]["status"] = "inactive"
    again = shop.admin.post("/v1/admin/stripe/setup").json()["data"]
    assert (stripe.objects, any(each["created"] for each in again), len(again)) == (before, False, 16)
    assert len(stripe.all("billing.meter", status="active")) == 5
    assert {price["unit_amount_decimal"] * 1_000_000 for price in stripe.all("price")} == {100}  # cents


def test_a_tenant_gets_one_customer_one_checkout_and_one_subscription(shop, stripe):
    assert shop.http.post("/v1/billing/portal").status_code == 409
    assert len({shop.http.post("/v1/billing/checkout").json()["url"] for _ in range(2)}) == 1
    shop.subscribe()
    (customer,), (session,) = stripe.all("customer"), stripe.all("checkout.session")
    assert (customer["name"], len(session["line_items"]), shop.account()["subscription"]) == (
        "<acme> & co",
        5,
        "active",
    )
    assert shop.http.post("/v1/billing/checkout").json()["error"]["code"] == "subscribed"
    assert shop.http.post("/v1/billing/portal").json()["url"] == stripe.all("billing_portal.session")[0]["url"]


def test_a_failed_payment_gives_grace_then_suspends_and_keeps_the_data_until_it_is_paid(shop, stripe):
    shop.subscribe()
    stripe.change(shop.subscription, "past_due")
    shop.settle()
    assert shop.account()["suspends_at"] == pytest.approx(time.time() + 7 * DAY, abs=2)
    stripe.change(shop.subscription, "unpaid")
    shop.settle(7 * DAY - 5)
    shop.checkpoint(job := shop.admit(shop.submit(shop.http)), 1)
    shop.settle(6)
    shop.reconcile()
    shop.pause(job)
    shop.app.state.callers.clear()
    upload = shop.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": b"{}"})
    refused = [
        upload,
        shop.http.post("/v1/graders/bundles", files={"file": b""}),
        shop.http.post("/v1/deployments", json={"model": tasks.MODEL}),
        shop.http.post(f"/v1/fine_tuning/jobs/{job}/resume"),
    ]
    assert {(it.status_code, it.json()["error"]["code"]) for it in refused} == {(402, "payment_required")}
    (adapter,) = shop.http.get("/v1/adapters").json()["data"]
    assert (
        shop.http.get(f"/v1/adapters/{adapter['id']}/content").is_success
        and shop.http.post("/v1/billing/portal").is_success
    )
    assert shop.job(job).paused_for == "payment"
    stripe.change(shop.subscription, "active")
    shop.settle()
    assert (shop.account()["blocked"], shop.account()["suspends_at"]) == (None, None)


def test_the_order_and_repetition_of_webhooks_make_no_difference(shop, stripe):
    for order in itertools.permutations(range(3)):
        for statuses, ending in [(("past_due", "active"), "active"), (("past_due", "canceled"), "cancelled")]:
            shop.new_tenant()
            subscription = stripe.pay(shop.http.post("/v1/billing/checkout").json()["url"])
            for status in statuses:
                stripe.change(subscription, status)
            sent = list(stripe.outbox)
            for at in [*order, order[0]]:
                stripe.outbox = [sent[at]]
                shop.settle()
            assert (shop.account()["subscription"], bool(shop.account()["blocked"])) == (ending, ending == "cancelled")
            with shop.platform.db.read() as session:
                assert session.get(CustomerRow, subscription["customer"]).notices == 3


def test_a_lost_webhook_is_made_up_for_and_a_cancelled_tenant_can_return_or_be_exempt(shop, stripe):
    shop.subscribe()
    stripe.change(shop.subscription, "canceled")
    stripe.outbox.clear()
    shop.settle(HOUR + 1)
    assert "suspended" in shop.account()["blocked"]
    for exempt in (True, False):
        shop.admin.patch(f"/v1/admin/tenants/{shop.tenant_id}", json={"payment_exempt": exempt})
        assert (shop.account()["blocked"] is None) == exempt
    shop.subscribe()
    assert (shop.account()["subscription"], shop.account()["blocked"]) == ("active", None)


def test_subscribing_again_does_not_escape_an_unpaid_invoice(shop, stripe):
    shop.subscribe()
    invoice = stripe.fail_payment(shop.subscription)
    stripe.change(shop.subscription, "canceled")
    assert invoice["hosted_invoice_url"] in shop.http.post("/v1/billing/checkout").json()["error"]["message"]
    invoice["status"] = "paid"
    assert shop.http.post("/v1/billing/checkout").is_success


def test_one_fault_of_stripes_blocks_checkout_for_a_minute_at_most(shop, stripe):
    stripe.faults = [500]
    assert shop.http.post("/v1/billing/checkout").status_code == 502
    shop.settle(60)
    assert shop.http.post("/v1/billing/checkout").is_success


def test_a_webhook_needs_a_fresh_signature_over_its_own_bytes(shop):
    sign, body = sdk.WebhookSignature.generate_signature_header, '{"id": "evt_1", "type": "ping"}'
    right = stand_in.SECRETS[1]
    cases = [
        (body, ""),
        (body, "t=x"),
        (body, "t=1,v1=é".encode()),
        (body, sign(body, "whsec_other")),
        (body + " ", sign(body, right)),
        (b"\xff", sign(body, right)),
    ]
    cases += [(body, sign(body, right, int(time.time()) - 301)), ("[]", sign("[]", right)), (body, sign(body, right))]
    replies = [
        shop.public.post("/v1/stripe/webhook", content=text, headers={"Stripe-Signature": header})
        for text, header in cases
    ]
    assert [reply.status_code for reply in replies] == [400] * 8 + [200]


def test_when_stripe_is_down_or_not_set_up_the_caller_is_told_so(shop, stripe):
    stripe.down = True
    assert shop.http.post("/v1/billing/checkout").json()["error"]["message"].startswith("Stripe could not be reached")
    stripe.reset()
    assert "tunery billing setup" in shop.http.post("/v1/billing/checkout").json()["error"]["message"]


@pytest.mark.parametrize(
    "form", ["", "currency=usd&price=1", "currency=usd&unit_amount=a", "currency=usd&recurring[interval]=moon"]
)
def test_the_stand_in_refuses_what_the_sdks_types_do(form):
    with pytest.raises(InvalidError):
        parse(form, sdk.params.PriceCreateParams)
