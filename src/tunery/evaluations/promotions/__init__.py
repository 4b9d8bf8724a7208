"""Promotions: an alias moves to a new model if an evaluation shows that it is better."""
