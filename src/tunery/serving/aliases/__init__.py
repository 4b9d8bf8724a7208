"""Aliases: a tenant's stable names for models, with canaries and rollbacks."""
