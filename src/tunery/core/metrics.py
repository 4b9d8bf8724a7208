"""The Prometheus metrics of one server. No label names a tenant, or holds anything that a caller wrote."""

from prometheus_client import Counter, Gauge, Histogram

_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300)

REQUEST_SECONDS = Histogram(
    "tunery_request_seconds", "Time from a request to its reply's last byte.", ["route", "status"], buckets=_BUCKETS
)
OPEN_REQUESTS = Gauge("tunery_open_requests", "Requests in progress.")
LEDGER_SECONDS = Histogram("tunery_ledger_commit_seconds", "Time to commit a batch of charges.", buckets=_BUCKETS)
LOST_CHARGES = Counter(
    "tunery_lost_charges", "Charges that could not be written to the ledger, and were logged instead."
)
OWED_CHARGES = Gauge("tunery_owed_charges", "Charges that are kept in memory until the ledger can be written.")
TOKENS = Counter("tunery_tokens", "Tokens served.", ["meter"])
STEP_SECONDS = Histogram(
    "tunery_reconcile_seconds", "Time for one reconciler step on one row.", ["table"], buckets=_BUCKETS
)
STEP_FAILURES = Counter("tunery_reconcile_failures", "Reconciler steps that raised an exception.", ["table"])
ATTEMPTS_ENDED = Counter("tunery_workloads_ended", "Workloads that ended, by kind and reason.", ["kind", "reason"])
DAMAGED_BLOBS = Counter("tunery_damaged_blobs", "Reads that found a blob missing or damaged.", ["fault"])
ADAPTER_LOAD_FAILURES = Counter("tunery_adapter_load_failures", "Adapters that a replica could not load.", ["reason"])
