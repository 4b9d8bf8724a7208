"""The routes for an account: keys, usage, billing and webhooks."""
