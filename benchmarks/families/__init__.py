"""A training step of each model family, beside stock TRL. Start with `__main__.py`."""
