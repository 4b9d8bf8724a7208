"""Moves settled months of the ledger to the blob store, so that the database does not grow without end.

`service.py` records that the operator wants a month archived, and `reconciler.py` moves its rows, for each tenant for
which `settlement.py` finds the month settled. `parts.py` reads and writes the files.

Each charge is at every moment either a row of the ledger or a line of one part, never both. The daily totals, the
spending, the adjustments and Stripe's batches stay in the database.
"""
