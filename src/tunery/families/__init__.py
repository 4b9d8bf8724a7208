"""Model families: what differs from one maker's models to another's.

`listed/` has one file for each family that Tunery supports by name, and `family.py` says what such a file holds.
`formats/` has the ways in which they write tool calls and reasoning, and `templates.py` finds a model's.
Start at `architecture.py`, which finds a model's family from its `config.json`. Nothing here imports torch.
"""
