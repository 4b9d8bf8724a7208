"""The invoices of the stand-in for Stripe. They follow Stripe's guides to cancelling and to usage-based billing.

- A period's invoice is a draft for an hour, and then holds the usage that Stripe had received for the period.
- A cancellation at the end of a period leaves that invoice as it would have been.
- Any other cancellation, whether from the dashboard, by failed payments or by deleting the customer, discards the
  period's usage unless it asks for `invoice_now`. It also stops drafts from being finalised.
- The two billing modes cancel alike. The classic one begins a subscription with an invoice whose lines are all zero.
"""

import time
from collections import Counter
from typing import get_args

from tests.support.stripe_params import InvalidError
from tunery.billing import months
from tunery.schemas.usage import Meter

HOUR, CENT = 3600, 10_000
EMBEDDED_LINES = 3  # fewer than Stripe's ten, so that a caller which does not ask for the rest is found out


class Invoicing:
    def cancel(self, subscription, invoice_now=False):
        self.advance()
        self.change(subscription, "canceled")
        if invoice_now:
            self._begin_invoice(subscription, subscription["ended_at"], finalizes_at=time.time())
            self.advance()

    def cancel_at_period_end(self, subscription):
        subscription["cancel_at"] = months.bounds(months.this_month())[1]

    def delete_customer(self, customer_id):
        for subscription in self.all("subscription", customer=customer_id, ended_at=None):
            self.cancel(subscription)
        self.objects[customer_id] = {"id": customer_id, "object": "customer", "deleted": True}

    def advance(self):
        """Do what Stripe would have done by now: begin and finalise each period's invoice, and end subscriptions."""
        now = time.time()
        for subscription in self.all("subscription"):
            while (end := months.bounds(months.month_of(subscription["billed_to"]))[1]) <= (
                subscription["ended_at"] or now
            ):
                self._begin_invoice(subscription, end, finalizes_at=end + HOUR)
                if subscription.get("cancel_at") == end:
                    self.change(subscription, "canceled")
                    subscription["ended_at"] = end
        for invoice in self.all("invoice", status="draft"):
            if invoice["parent"] and invoice["finalizes_at"] <= now:
                ended_at = self.objects[invoice["parent"]["subscription_details"]["subscription"]]["ended_at"]
                if not invoice["period"]["end"] < (ended_at or 0) < invoice["finalizes_at"]:
                    self.finalize(invoice, invoice["finalizes_at"])

    def finalize(self, invoice, at=None):
        if invoice["status"] != "draft":
            raise InvalidError("This invoice is already finalized.")
        if invoice["parent"]:
            self._set_lines(invoice, self._usage_lines(invoice, at or time.time()))
        customer = self.objects[invoice["customer"]]
        due = sum(line["amount"] for line in invoice["all_lines"]) + customer.get("balance", 0)
        if "deleted" not in customer:
            customer["balance"] = min(0, due)
        invoice |= {"status": "paid" if invoice["parent"] or due <= 0 else "open", "amount_due": max(0, due)}
        return invoice

    def invoiced(self):
        """Return the cents on finalised invoices, by meter."""
        self.advance()
        cents = Counter()
        for invoice in self.all("invoice"):
            for line in invoice["all_lines"] * (invoice["status"] != "draft"):
                product = line["pricing"] and line["pricing"]["price_details"]["product"].removeprefix("tunery_")
                cents[product or line["metadata"]["tunery_meter"]] += line["amount"]
        return {meter: amount for meter, amount in cents.items() if amount}

    def new_invoice(self, fields):
        defaults = {
            "status": "draft",
            "created": int(time.time()),
            "parent": None,
            "metadata": {},
            "attempted": False,
            "latest_revision": None,
        }
        invoice = self._add("invoice", defaults | fields)
        invoice["hosted_invoice_url"] = f"https://stripe.example/{invoice['id']}"
        self._set_lines(invoice, [])
        return invoice

    def _add_item(self, given):
        invoice = self.objects[given["invoice"]]
        if invoice["status"] != "draft" or invoice["customer"] != given["customer"]:
            raise InvalidError("An item can be added only to a draft of the same customer.")
        line = {"pricing": None, **{name: given[name] for name in ("amount", "period", "metadata")}}
        self._set_lines(invoice, [*invoice["all_lines"], line])
        return self._add("invoiceitem", given)

    def _begin_invoice(self, subscription, end, finalizes_at):
        invoice = self.new_invoice(
            {
                "customer": subscription["customer"],
                "parent": {"subscription_details": {"subscription": subscription["id"]}},
                "created": end,
                "period": {"start": subscription["billed_to"], "end": end},
                "finalizes_at": finalizes_at,
            }
        )
        subscription["billed_to"] = end
        self._set_lines(invoice, self._usage_lines(invoice, end))

    def _usage_lines(self, invoice, at):
        period = invoice["period"]
        micros = Counter()
        for event in self.events:
            own = event["counts"] and event["payload"]["stripe_customer_id"] == invoice["customer"]
            if own and period["start"] <= event["timestamp"] < period["end"] and event["received"] + self.lag <= at:
                micros[event["event_name"]] += event["value"]
        return [
            {
                "amount": (micros[name] + CENT // 2) // CENT,
                "period": period,
                "metadata": {},
                "pricing": {"price_details": {"product": name}},
            }
            for name in sorted(f"tunery_{meter}" for meter in get_args(Meter))
        ]

    def _set_lines(self, invoice, lines):
        lines = [{**line, "id": f"il_{number}", "object": "line_item"} for number, line in enumerate(lines)]
        invoice["all_lines"] = lines
        invoice["lines"] = {"object": "list", "data": lines[:EMBEDDED_LINES], "has_more": len(lines) > EMBEDDED_LINES}
