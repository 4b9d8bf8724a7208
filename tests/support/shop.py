"""A staged control plane that bills a tenant through the stand-in for Stripe, on a clock that the test moves."""

import calendar
import itertools
import time
from dataclasses import replace
from functools import partial

from starlette.testclient import TestClient

from tests.support import tasks
from tests.support.server import ADMIN_KEY
from tests.support.staged import Stage
from tunery.billing import ledger, months, tariffs
from tunery.billing.stripe import export, inbox
from tunery.billing.stripe.tables import CustomerRow, NoticeRow
from tunery.catalog import service as catalog
from tunery.core import leases
from tunery.core.settings import Settings

START = calendar.timegm((2031, 1, 29, 12, 0, 0))


class Clock:
    def __init__(self, monkeypatch):
        self.now = START
        monkeypatch.setattr(time, "time", self)

    def __call__(self):
        self.now += 1e-4
        return self.now


class Shop(Stage):
    def __init__(self, platform, stripe):
        given = {"data_dir": platform.settings.data_dir, "admin_key": ADMIN_KEY, **stripe.settings}
        super().__init__(replace(platform, settings=Settings(**given)))
        self.stripe, self.admin, self.public = stripe, self.client(ADMIN_KEY), TestClient(self.app)
        self._sources = itertools.count()
        self.admin.post("/v1/admin/stripe/setup").raise_for_status()
        self.new_tenant()

    def new_tenant(self):
        made = self.admin.post("/v1/admin/tenants", json={"name": "<acme> & co"}).json()
        self.tenant_id, self.http = made["id"], self.client(made["api_key"])

    def subscribe(self):
        self.subscription = self.stripe.pay(self.http.post("/v1/billing/checkout").raise_for_status().json()["url"])
        self.settle()

    def use(self, quantity, meter="output_tokens", model="a"):
        with self.platform.db.write() as session:
            rate = tariffs.for_model(session, catalog.get(session, tasks.MODEL)).at(now := time.time())[meter]
            ledger.append(
                session,
                [ledger.Charge(self.tenant_id, meter, str(next(self._sources)), quantity, rate, model, created_at=now)],
            )

    def adjust(self, micros):
        body = {"amount_micros": micros, "reason": "goodwill"}
        self.admin.post(f"/v1/admin/tenants/{self.tenant_id}/adjustments", json=body).raise_for_status()

    def work(self):
        """What the reconcilers have to do at this moment. Unlike theirs, an error is not caught."""
        for table, step in [(NoticeRow, inbox.step), (CustomerRow, export.step)]:
            while lease := leases.claim(self.platform.db, table):
                leases.release(lease, partial(step, self.platform)(lease))

    def settle(self, seconds=0):
        time.time.now += seconds
        self.stripe.deliver(self.public)
        self.work()

    def account(self):
        return self.http.get("/v1/billing").json()

    def report(self, month=None):
        path = f"/v1/admin/stripe/reconcile/{month or months.this_month()}"
        return self.admin.post(path, params={"tenant": self.tenant_id}).raise_for_status().json()

    def differences(self, month=None):
        return [(it["kind"], it["amount_micros"]) for it in self.report(month)["differences"]]

    def resend(self, month=None):
        named = [
            batch_id for it in self.report(month)["differences"] if it["needs_action"] for batch_id in it["batch_ids"]
        ]
        return [self.admin.post(f"/v1/admin/stripe/batches/{batch_id}/resend").status_code for batch_id in named]
