"""Webhooks, which notify a tenant's own service of events such as the end of a job.

`service` manages webhooks and queues events, and `reconciler` sends the events in the background.
"""
