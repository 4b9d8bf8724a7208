"""A stateful stand-in for the part of Stripe that Tunery uses. The real SDK calls it over loopback."""

import itertools
import json
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import stripe
from stripe import params

from tests.support.stripe_invoices import Invoicing
from tests.support.stripe_params import InvalidError, parse
from tunery.billing import months

KEY, SECRETS = "sk_test_stand_in", ("whsec_snapshot", "whsec_thin")
HOUR, DAY = 3600, 86_400


class Stripe(Invoicing):
    """The stand-in's state. A test can set `lag`, the seconds by which the meters' summaries lag, and `faults`.

    `faults` lists what goes wrong with the next meter events, balance transactions, sessions and invoices, in order.

    A fault is 400, 429, 500, `500 after` (it is stored all the same), `lost` (stored, with no reply), `unsent`, or
    `dropped` (200, and later an error report).
    """

    def __init__(self):
        self.reset()

    def reset(self):
        self.objects, self.events, self.replies, self.reports, self.outbox = {}, [], {}, {}, []
        self.faults, self.lag, self.down, self.invalid = [], 0, False, []
        self.billing_mode = "flexible"
        self.pages_url = "https://stripe.example"  # a browser test sets this to the stand-in's own /pages
        self._numbers = itertools.count(1)

    @property
    def settings(self):
        return {
            "stripe_key": KEY,
            "stripe_webhook_secrets": ", ".join(SECRETS),
            "stripe_return_url": "https://example.com/billing",
            "stripe_api_url": self.url,
        }

    # What people do on Stripe's pages, and what Stripe does by itself.

    def pay(self, url):
        session = self.objects[url.rpartition("/")[2]]
        assert session["status"] == "open"
        session["status"] = "complete"
        made = self._add(
            "subscription",
            {"customer": session["customer"], "metadata": session["subscription_data"]["metadata"]},
            status="active",
            start_date=int(time.time()),
            ended_at=None,
            billed_to=int(time.time()),
        )
        if self.billing_mode == "classic":
            self._begin_invoice(made, made["start_date"], finalizes_at=time.time())
        self._notify("checkout.session.completed", session)
        return made

    def page(self, session_id):
        """Return the HTML of a session's Checkout page or customer portal."""
        session = self.objects[session_id]
        pay = '<form method="post"><button>Subscribe</button></form>' if session["status"] == "open" else ""
        back = session.get("cancel_url") or session["return_url"]
        return f'<!doctype html><title>Stripe</title><link rel="icon" href="data:,">{pay}<a href="{back}">Back</a>'

    def change(self, subscription, status):
        subscription |= {"status": status, "ended_at": int(time.time()) if status == "canceled" else None}
        self._notify(f"customer.subscription.{'deleted' if status == 'canceled' else 'updated'}", subscription)

    def fail_payment(self, subscription):
        self.change(subscription, "past_due")
        return self.new_invoice({"status": "open", "attempted": True, "customer": subscription["customer"]})

    def deliver(self, client, order=list):
        waiting, self.outbox = self.outbox, []
        for body, secret in order(waiting):
            signature = stripe.WebhookSignature.generate_signature_header(body, secret)
            client.post("/v1/stripe/webhook", content=body, headers={"Stripe-Signature": signature}).raise_for_status()

    def counted(self, meter, invoiced=False):
        """By month, with no lag. An invoice is final an hour after its month."""
        found = Counter()
        for event in self.events:
            month = months.month_of(event["timestamp"])
            if event["counts"] and event["event_name"] == f"tunery_{meter}":
                found[month] += event["value"] * (not invoiced or event["received"] < months.bounds(month)[1] + HOUR)
        return found

    def all(self, kind, **wanted):
        return [it for it in reversed(self.objects.values()) if it["object"] == kind and wanted.items() <= it.items()]

    # Its API.

    def answer(self, method, path, form, headers):
        if self.down:
            return None
        if headers["Authorization"] != f"Bearer {KEY}":
            return _error(401, "Invalid API Key provided: sk_test_****rong")
        self.advance()
        key = headers["Idempotency-Key"]
        if key in self.replies and time.time() < self.replies[key][0] + DAY:
            _, earlier, reply = self.replies[key]
            return (
                reply
                if earlier == (path, form)
                else _error(400, "Keys must be used with the same parameters.", "idempotency_error")
            )
        fault = self.faults.pop(0) if self.faults and method == "POST" and path.endswith(_FALLIBLE) else None
        if fault in (400, 429, "unsent"):
            return None if fault == "unsent" else _error(fault, "Refused.")
        try:
            reply = None if fault == 500 else self._route(method, path, form, key, fault == "dropped")
        except InvalidError as error:
            self.invalid.append(str(error))
            return _error(400, str(error))
        reply = _error(500, "Something went wrong.", "api_error") if fault in (500, "500 after") else reply
        if key:
            self.replies[key] = time.time(), (path, form), reply
        return None if fault == "lost" else reply

    def _route(self, method, path, form, key, dropped):
        owner = match[1] if (match := re.search(r"/(\w+_\w+)/\w+$", path.replace("billing_portal", "portal"))) else None
        route = f"{method} {path.replace(owner, '*') if owner else path}"
        if route == "POST /v1/billing/meter_events":
            return self._meter_event(parse(form, params.billing.MeterEventCreateParams), key, dropped)
        if route == "GET /v1/billing/meters/*/event_summaries":
            return _page(*self._summaries(owner, parse(form, params.billing.MeterEventSummaryListParams)))
        if route == "POST /v1/billing/meters/*/reactivate":
            self.objects[owner]["status"] = "active"
            return 200, self.objects[owner]
        if route == "POST /v1/checkout/sessions/*/expire":
            if self.objects[owner]["status"] != "open":
                return _error(400, "Only an open session can be expired.")
            self.objects[owner]["status"] = "expired"
            return 200, self.objects[owner]
        if method == "GET" and re.fullmatch(r"/v1/customers/\w+", path):
            return 200, self.objects[path.rpartition("/")[2]]
        if route == "GET /v1/invoices/*/lines":
            return _page(self.objects[owner]["all_lines"], parse(form, params.InvoiceLineItemListParams))
        if route == "POST /v1/invoices/*/finalize":
            parse(form, params.InvoiceFinalizeInvoiceParams)
            return 200, self.finalize(self.objects[owner])
        if route == "POST /v1/invoiceitems":
            return 200, self._add_item(parse(form, params.InvoiceItemCreateParams))
        if path.startswith("/v2/core/events/"):
            return 200, self.reports[path.rpartition("/")[2]]
        kind, module, stem = _COLLECTIONS[route.partition(" /v1/")[2]]
        given = parse(form, getattr(module, f"{stem}{'Create' if method == 'POST' else 'List'}Params"))
        given |= {"customer": owner} if owner else {}
        # Stripe's guides do not say whether a deleted customer's objects can be listed, so this assumes the worse.
        if "deleted" in self.objects.get(given.get("customer"), {}):
            return _error(400, f"No such customer: '{given['customer']}'")
        if method == "POST":
            return 200, self._create(kind, given)
        filters = ("customer", "active", *["status"] * (kind == "invoice"))
        found = self.all(kind, **{name: given[name] for name in filters if name in given})
        found = [it for it in found if "created" not in given or it["created"] >= given["created"]["gte"]]
        for plural, name in [("ids", "id"), ("lookup_keys", "lookup_key")]:
            found = [it for it in found if plural not in given or it[name] in given[plural]]
        return _page([it for it in found if it.get("status") != "canceled" or given.get("status") == "all"], given)

    def _create(self, kind, given):
        named = [given.get(name) for name in ("customer", "product", "configuration")]
        named += [given.get("recurring", {}).get("meter"), *(item["price"] for item in given.get("line_items", []))]
        if missing := set(named) - {None, *self.objects}:
            raise InvalidError(f"No such object: {missing}")
        if given.get("id") in self.objects or (
            "event_name" in given and self.all(kind, event_name=given["event_name"])
        ):
            raise InvalidError("It already exists.")
        if any("quantity" in item for item in given.get("line_items", [])) or len(given.get("unit_label", "")) > 12:
            raise InvalidError("A metered price takes no quantity, and a unit label has 12 characters at most.")
        if kind == "invoice":
            return self.new_invoice(given)
        if kind == "customer_balance_transaction":
            self.objects[given["customer"]]["balance"] += given["amount"]
        defaults = {
            "balance": 0,
            "status": "open" if kind == "checkout.session" else "active",
            "active": True,
            "event_time_window": None,
        }
        made = self._add(kind, {"metadata": {}, **defaults, **given})
        made["url"] = f"{self.pages_url}/{made['id']}"
        return made

    def _meter_event(self, given, key, dropped):
        now, identifier, payload = time.time(), given["identifier"], given["payload"]
        if len(identifier) > 100 or not payload["value"].isdecimal():
            raise InvalidError("The identifier is too long, or the value is not a whole number.")
        if any(each["identifier"] == identifier and now < each["received"] + DAY for each in self.events):
            return _error(400, f"An event already exists with identifier {identifier}.")
        problems = {
            "no_meter": dropped or not self.all("billing.meter", event_name=given["event_name"], status="active"),
            "meter_event_customer_not_found": payload["stripe_customer_id"] not in self.objects,
            "timestamp_in_future": given["timestamp"] > now + 300,
            "timestamp_too_far_in_past": given["timestamp"] < now - 35 * DAY,
        }
        if code := next((code for code, found in problems.items() if found), None):
            self._report(code, key)
        self.events.append({**given, "value": int(payload["value"]), "received": now, "counts": not code})
        return 200, {"object": "billing.meter_event", **given}

    def _summaries(self, meter_id, given):
        start, end, hourly = given["start_time"], given["end_time"], given.get("value_grouping_window") == "hour"
        if start % (HOUR if hourly else 60) or end % (HOUR if hourly else 60):
            raise InvalidError("The times are not aligned.")
        sums = Counter({} if hourly else {start: 0})
        for it in self.events:
            own = (it["event_name"], it["payload"]["stripe_customer_id"]) == (
                self.objects[meter_id]["event_name"],
                given["customer"],
            )
            if own and it["counts"] and start <= it["timestamp"] < end and it["received"] + self.lag <= time.time():
                sums[it["timestamp"] // HOUR * HOUR if hourly else start] += it["value"]
        rows = [
            {"id": f"s{at}", "object": "billing.meter_event_summary", "start_time": at, "aggregated_value": float(n)}
            for at, n in sums.items()
        ]
        return rows, given

    def _add(self, kind, fields, **more):
        made = {"id": f"{kind.rpartition('.')[2][:3]}_{next(self._numbers)}", "object": kind, **fields, **more}
        self.objects[made["id"]] = made
        return made

    def _notify(self, kind, subject):
        event = {"id": f"evt_{next(self._numbers)}", "object": "event", "type": kind, "data": {"object": subject}}
        self.outbox.append((json.dumps(event), SECRETS[0]))

    def _report(self, code, key):
        kind = f"v1.billing.meter.{'no_meter_found' if code == 'no_meter' else 'error_report_triggered'}"
        thin = {
            "id": f"evt_{next(self._numbers)}",
            "object": "v2.core.event",
            "type": kind,
            "created": "2026-01-01T00:00:00Z",
        }
        errors = {
            "code": code,
            "error_count": 1,
            "sample_errors": [{"error_message": "Refused.", "request": {"identifier": key}}],
        }
        self.reports[thin["id"]] = {**thin, "data": {"reason": {"error_count": 1, "error_types": [errors]}}}
        self.outbox.append((json.dumps(thin), SECRETS[1]))


_FALLIBLE = ("_events", "_transactions", "/sessions", "/invoices", "/invoiceitems", "/finalize")
_COLLECTIONS = {
    "billing/meters": ("billing.meter", params.billing, "Meter"),
    "products": ("product", params, "Product"),
    "prices": ("price", params, "Price"),
    "customers": ("customer", params, "Customer"),
    "invoices": ("invoice", params, "Invoice"),
    "subscriptions": ("subscription", params, "Subscription"),
    "customers/*/balance_transactions": ("customer_balance_transaction", params, "CustomerBalanceTransaction"),
    "checkout/sessions": ("checkout.session", params.checkout, "Session"),
    "billing_portal/sessions": ("billing_portal.session", params.billing_portal, "Session"),
    "billing_portal/configurations": ("billing_portal.configuration", params.billing_portal, "Configuration"),
}


def _error(status, message, kind="invalid_request_error"):
    return status, {"error": {"type": kind, "message": message}}


def _page(rows, given):
    """Its pages are short, so that a caller which does not follow them is found out."""
    first = [row["id"] for row in rows].index(given["starting_after"]) + 1 if "starting_after" in given else 0
    size = min(given.get("limit", 10), 10)
    return 200, {"object": "list", "data": rows[first : first + size], "has_more": first + size < len(rows)}


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        path, _, query = self.path.partition("?")
        form = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode() or query
        if path.startswith("/pages/"):
            self._serve_page(path.removeprefix("/pages/"))
            return
        with self.server.lock:
            reply = self.server.stripe.answer(self.command, path, form, self.headers)
        if reply:
            self.send_response(reply[0])
            self.end_headers()
            self.wfile.write(json.dumps({"url": path, **reply[1]}, default=str).encode())

    def _serve_page(self, session_id):
        stand_in = self.server.stripe
        if self.command == "POST":
            stand_in.pay(self.path)
            self.send_response(303)
            self.send_header("Location", stand_in.objects[session_id]["success_url"])
        else:
            self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(stand_in.page(session_id).encode())

    do_GET = do_POST = _serve

    def log_message(self, *_):
        pass


@contextmanager
def running():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.stripe, server.lock = Stripe(), threading.Lock()
        server.stripe.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server.stripe
        server.shutdown()
