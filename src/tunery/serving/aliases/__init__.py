"""Aliases: stable names that a tenant's product calls while the model behind them changes.

An alias can send a share of its requests to a second model, the canary, and can be rolled back. Start with
`service.py`. Requests resolve aliases in `serving/models.py`.
"""
