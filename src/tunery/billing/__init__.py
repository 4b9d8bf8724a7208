"""Billing: what tenants use, what it costs, and the limits on their spending.

Money is counted in micro-dollars ("micros"). A meter is a kind of usage, such as `output_tokens`, and a rate is a
meter's price in micro-dollars per million units. Start with `ledger.py`, which records every charge.

- `prices.py` lets the operator edit the price book, and `tariffs.py` reads it to find the rates at a given moment.
- `caps.py` and `reservations.py` enforce monthly spending caps.
- `usage.py`, `statements.py` and `status.py` report on the ledger. `adjustments.py` adds credits and corrections.
- `archive/` moves settled months of the ledger to the blob store.
- `stripe/` collects payment, if the operator has set it up.

Storage is metered by `tunery.operations.storage_metering`, since that reads the tables of features above this one.
"""
