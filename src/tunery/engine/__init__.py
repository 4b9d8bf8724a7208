"""The embedded inference engine, and the agent that sits beside an engine."""

import gc

# Every workload imports this first. Full collections find nothing while torch and transformers load, and by default
# take a fifth of that time.
gc.set_threshold(10_000, 10, 100)
