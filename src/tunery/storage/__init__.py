"""Storage quotas: what each tenant stores, whether it may store more, and the expiry of what no quota counts.

A request that stores something is admitted by `quotas`, which measures what the tenant has. Background work, which is
in the packages below this one, only reads the verdict that `quotas` leaves on the tenant's row: see
`accounts.storage_refusal`.
"""
