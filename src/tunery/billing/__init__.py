"""The ledger, prices, caps, and what goes to Stripe."""
