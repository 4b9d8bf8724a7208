"""Tenants, their keys and sign-ins, their webhooks, and the audit log of what operators did."""
