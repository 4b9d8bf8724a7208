"""The routes for an account: keys, usage, billing, webhooks and console sign-ins."""
