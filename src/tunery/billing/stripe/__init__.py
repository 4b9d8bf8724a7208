"""Collects payment through Stripe, by exporting the ledger to Stripe's usage meters.

`setup.py` prepares the operator's Stripe account, and `subscriptions.py` subscribes a tenant. From then on `export.py`
groups the tenant's new ledger rows into batches (`batches.py`) and sends each batch as one meter event. `inbox.py`
receives Stripe's webhooks.

An operator checks the result with `comparison.py`, which compares a month of the ledger with Stripe's totals
(`summaries.py`), and repairs it with `resend.py`.
"""
