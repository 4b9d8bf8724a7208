"""Graders, which score a model's answers. A tenant (one customer of the platform) defines them as JSON.

Start with `types` for the vocabulary and `scorers.open_scorer`, which turns a definition into an object that scores.
Each family of graders has a module: `builtin` (checks against the row), `python` (the tenant's code), `remote` (judge
models and HTTP services) and `multi` (combinations). A tenant's code runs only in `sandbox`, and `audit` tests a grader
before it is used for training.
"""
