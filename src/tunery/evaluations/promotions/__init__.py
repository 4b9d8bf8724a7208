"""Promotions: an alias moves to a new model if an evaluation shows that the new model is better.

The new model is the candidate, and the model that the alias points at is the incumbent. The rollback window is the time
after a promotion for which the incumbent's deployment keeps running, so that the alias can move back at once.
`service` creates a promotion, and `reconciler` carries it out.
"""
