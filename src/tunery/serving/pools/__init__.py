"""Pools of replicas (running inference engines): a shared pool for each base model, and a pool for each deployment.

A shared pool serves its base model and every tenant's adapters of that model. Gateways report their load in `demand`,
`scaling` turns it into a number of replicas, and `reconciler` starts and stops them. `service` is for the operator.
"""
