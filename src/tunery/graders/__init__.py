"""Tenants' graders and the sandbox that they run in."""
