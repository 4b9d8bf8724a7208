"""The commands for an account: keys, usage, billing and webhooks."""
