"""Promotions: an alias moves to a new model if an evaluation shows that the new model is better.

The new model is the candidate, and the model that the alias points at is the incumbent. `service` creates a promotion,
and `reconciler` carries it out.
"""
