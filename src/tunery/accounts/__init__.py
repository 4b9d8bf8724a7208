"""Tenants (customers' accounts), their API keys, console sign-ins and webhooks, and the operator's audit log.

The operator is whoever runs the installation and holds the admin key. Start with `callers`, which turns a request's
key into a `Caller`.

Deleting a tenant reaches into every feature, so it is in `tunery.operations.tenant_deletion`.
"""
