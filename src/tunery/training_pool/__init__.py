"""A replica of a training pool: one base model in memory, on which many jobs train their adapters at once.

Start with `__main__.py`. `server.py` takes the runners' requests, `adapters.py` keeps each adapter's operations in
order, and `operations.py` carries them out with `tunery.learner`. `sampling/` runs its samplings beside them.
`turns.py` shares the model fairly between tenants, and `meter.py` divides the pool's time between the adapters, for
billing.

No tenant's code runs here. All that a replica holds can be made again from the jobs' checkpoints.
"""
