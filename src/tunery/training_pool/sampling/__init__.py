"""An adapter's samplings, which run beside each other and beside its ordered operations.

`types.py` says what a sampler is given. `in_flight.py` takes samplings from a runner, and keeps their answers until it
has them. `lane.py` is how the embedded sampler works through one adapter's samplings, in the batches of `cohorts.py`.
"""
