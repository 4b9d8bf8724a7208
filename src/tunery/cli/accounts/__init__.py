"""The commands for accounts: keys, tenants, usage, billing, prices and webhooks."""
