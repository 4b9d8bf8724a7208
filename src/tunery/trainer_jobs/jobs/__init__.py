"""A fine-tuning job, from its creation through the queue and its workloads to its end.

Start at `creation.py`. `reconciler.py` then moves the job along, and `workload.py` answers the processes that run it.
"""
