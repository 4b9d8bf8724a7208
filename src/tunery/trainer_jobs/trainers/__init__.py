"""Trainers: jobs that learn, a step at a time, from episodes that the tenant has played and scored.

`service` creates and deletes trainers. `steps` queues the steps that a tenant submits, until the job's runner (the
process that trains) has taken them.
"""
