"""The training workload. Start with `loop.py`, which runs a job's steps and saves its checkpoints.

What a step does depends on the job's method (`method.py`): `reinforcement.py`, `supervised.py` or `external.py`.
"""
