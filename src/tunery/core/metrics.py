"""What one server counts for Prometheus. No label names a tenant, or holds anything that a caller wrote."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)

REQUEST_SECONDS = Histogram("tunery_request_seconds", "To a reply's last byte.", ["route", "status"], buckets=_SECONDS)
OPEN_REQUESTS = Gauge("tunery_open_requests", "Requests in progress.")
LEDGER_SECONDS = Histogram("tunery_ledger_commit_seconds", "To commit a batch of charges.", buckets=_SECONDS)
LOST_CHARGES = Counter("tunery_lost_charges", "Charges that are only in the log.")
TOKENS = Counter("tunery_tokens", "Tokens served.", ["meter"])
STEP_SECONDS = Histogram("tunery_reconcile_seconds", "For one step on one row.", ["table"], buckets=_SECONDS)
STEP_FAILURES = Counter("tunery_reconcile_failures", "Steps that raised.", ["table"])
ATTEMPTS_ENDED = Counter("tunery_workloads_ended", "By how they ended.", ["kind", "reason"])
