"""The catalog: the base models that the operator offers to tenants.

An entry records where a model's files are, what hardware it runs on, what it can do and what it costs. Start at
`service.py`, which stores and looks up entries. `adding.py` builds a new entry from a model's files, and `trial.py`
tries the model first. `shipped.py` has the entries that every installation starts with, and `capacity.py` says what
fits in this installation's memory.
"""
