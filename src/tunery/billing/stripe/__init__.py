"""Collects payment through Stripe, by exporting the ledger to Stripe's usage meters.

`setup.py` prepares the operator's Stripe account, and `subscriptions.py` subscribes a tenant. From then on `export.py`
groups the tenant's new ledger rows into batches (`batches.py`) and sends each batch as one meter event. `inbox.py`
receives Stripe's webhooks.

An operator checks the result with `comparison.py`, which compares a month of the ledger with Stripe's totals
(`records.py` and `summaries.py`), and repairs it with `resend.py`. Where a subscription has ended, `shortfalls.py` also
compares the month with Stripe's invoices (`invoices.py`), and `one_off.py` invoices what they lack.
"""
